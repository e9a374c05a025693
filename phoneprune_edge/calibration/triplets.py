"""Select PhonePrune's contrastive triplets from aligned speech.

The target is a rare allophone, the reference is the common allophone of the same phoneme, and the
distractor is a phoneme that the target is confused with.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from phoneprune_edge.phonetics.alignment import UNKNOWN_PHONE, Interval, Word
from phoneprune_edge.phonetics.contrasts import Contrast, ContrastTable, Triphone, list_triphones
from phoneprune_edge.speech.clips import interleave_groups
from phoneprune_edge.speech.utterances import Utterance

_MAX_CANDIDATES = 400  # for each role, so that matching time does not grow with the corpus
_MIN_OCCURRENCES = 5  # of each role; a contrast with fewer is reported as scarce


@dataclass(frozen=True)
class TripletConfig:
    count: int
    contrast_paths: tuple[Path, ...] = ()  # tables that extend the built-in ones
    use_random_phones: bool = False  # the experimental control


@dataclass(frozen=True)
class WordContext:
    """A word's phonemes around one phone. The words of a minimal pair have equal contexts."""

    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class PhoneOccurrence:
    utterance: Utterance
    word: Word
    phone: Interval
    context: WordContext


@dataclass(frozen=True)
class Triplet:
    contrast: str
    target: PhoneOccurrence
    reference: PhoneOccurrence
    distractor: PhoneOccurrence

    @property
    def is_minimal_pair(self) -> bool:
        return self.target.context == self.distractor.context


def select_triplets(
    speech: Mapping[str, Sequence[Utterance]], tables: Mapping[str, ContrastTable], count: int
) -> tuple[list[Triplet], list[str]]:
    """Return up to `count` triplets, round-robin over languages and contrasts.

    The second result names the contrasts that have too few occurrences.
    """
    language_streams, scarce_contrasts = [], []
    for language, utterances in sorted(speech.items()):
        table, contrast_streams = tables[language], []
        occurrences = _index_by_triphone(utterances, table)
        for contrast in table.contrasts:
            targets, references, distractors = _sample_candidates(contrast, table, occurrences)
            name = f"{language}: {contrast.name}"
            if min(len(targets), len(references), len(distractors)) < _MIN_OCCURRENCES:
                scarce_contrasts.append(name)
            contrast_streams.append(_match_triplets(name, targets, references, distractors))
        language_streams.append(interleave_groups(contrast_streams))
    return list(islice(interleave_groups(language_streams), count)), scarce_contrasts


def sample_random_triplets(
    speech: Mapping[str, Sequence[Utterance]], tables: Mapping[str, ContrastTable], count: int
) -> list[Triplet]:
    """Return the experimental control: triplets of uniformly sampled phones."""
    pools = []
    for language, utterances in sorted(speech.items()):
        groups = _index_by_triphone(utterances, tables[language]).values()
        if pool := [occurrence for group in groups for occurrence in group]:
            pools.append(pool)
    if not pools:
        return []
    rng = random.Random(0)
    return [Triplet("random", *rng.choices(pools[i % len(pools)], k=3)) for i in range(count)]


def _index_by_triphone(
    utterances: Sequence[Utterance], table: ContrastTable
) -> dict[Triphone, list[PhoneOccurrence]]:
    occurrences = defaultdict(list)
    for utterance in utterances:
        for word in utterance.words or []:
            labels = [phone.label for phone in word.phones]
            if UNKNOWN_PHONE in labels:
                continue
            phonemes = tuple(map(table.get_phoneme, labels))
            for index, triphone in enumerate(list_triphones(labels)):
                context = WordContext(phonemes[:index], phonemes[index + 1 :])
                occurrence = PhoneOccurrence(utterance, word, word.phones[index], context)
                occurrences[triphone].append(occurrence)
    return occurrences


def _sample_candidates(
    contrast: Contrast, table: ContrastTable, occurrences: Mapping[Triphone, list[PhoneOccurrence]]
) -> list[list[PhoneOccurrence]]:
    """Return a sample each of targets, references and distractors, minimal pairs first."""
    roles = []
    for pattern in (contrast.target, contrast.reference, contrast.distractor):
        triphones = [key for key in occurrences if table.matches_pattern(pattern, key)]
        roles.append([occurrence for key in triphones for occurrence in occurrences[key]])
    targets, _, distractors = roles
    paired_contexts = {o.context for o in targets} & {o.context for o in distractors}
    samples = []
    for role in roles:
        by_context = defaultdict(list)
        for occurrence in random.Random(0).sample(role, len(role)):
            by_context[occurrence.context].append(occurrence)
        contexts = sorted(by_context, key=lambda context: context not in paired_contexts)
        interleaved = interleave_groups(by_context[context] for context in contexts)
        samples.append(list(islice(interleaved, _MAX_CANDIDATES)))
    return samples


def _match_triplets(
    contrast_name: str,
    targets: list[PhoneOccurrence],
    references: list[PhoneOccurrence],
    distractors: list[PhoneOccurrence],
) -> Iterator[Triplet]:
    """Yield triplets, removing their members from the three lists."""
    word_counts: Counter[str] = Counter()
    speaker_counts: Counter[str | None] = Counter()
    while targets and references and distractors:
        distractor_contexts = {distractor.context for distractor in distractors}
        # Prefer an unused word, then a minimal pair, then the least used speaker.
        target = min(
            targets,
            key=lambda occurrence: (
                word_counts[occurrence.word.label],
                occurrence.context not in distractor_contexts,
                speaker_counts[occurrence.utterance.clip.speaker],
            ),
        )
        targets.remove(target)
        word_counts[target.word.label] += 1
        speaker_counts[target.utterance.clip.speaker] += 1
        reference = _pop_most_similar(references, target)
        yield Triplet(contrast_name, target, reference, _pop_most_similar(distractors, target))


def _pop_most_similar(
    candidates: list[PhoneOccurrence], target: PhoneOccurrence
) -> PhoneOccurrence:
    """Remove and return the candidate that is most like `target` in all but the phone itself."""

    def rank_similarity(candidate: PhoneOccurrence) -> tuple[bool, bool, int, bool]:
        has_same_left = candidate.context.before[-1:] == target.context.before[-1:]
        has_same_right = candidate.context.after[:1] == target.context.after[:1]
        return (
            candidate is not target,
            candidate.context == target.context,
            has_same_left + has_same_right,
            candidate.utterance.clip.speaker == target.utterance.clip.speaker,
        )

    most_similar = max(candidates, key=rank_similarity)
    candidates.remove(most_similar)
    return most_similar
