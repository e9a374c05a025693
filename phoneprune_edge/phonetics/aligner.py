"""Forced alignment of audio to pronunciations, without a pretrained acoustic model.

A monophone HMM is trained on the speech that it aligns, by Viterbi training: alignment and
re-estimation alternate. Instead of a flat start, the first alignment uses fixed priors for each
phone's manner of articulation.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from phoneprune_edge.phonetics.alignment import Interval, Word
from phoneprune_edge.phonetics.features import HOP_SAMPLES, compute_mfcc
from phoneprune_edge.phonetics.g2p import Pronunciation
from phoneprune_edge.phonetics.hmm import (
    AlignmentGraph,
    Boundaries,
    MonophoneHmm,
    StateNode,
    build_state_sequence,
    compute_cumulative_scores,
    estimate_hmm,
    run_viterbi,
)
from phoneprune_runtime.audio.constants import SAMPLE_RATE, Samples

_ITERATION_COUNT = 10
# At first the states of a phone are identical, so the boundaries between them are arbitrary.
_UNIFORM_ITERATION_COUNT = 3


def train_hmm(utterances: Sequence[tuple[Samples, Sequence[Pronunciation]]]) -> MonophoneHmm | None:
    """Run Viterbi training on (audio, transcript) pairs. Return None if none can be aligned."""
    graphs = [_build_graph(samples, pronunciations) for samples, pronunciations in utterances]
    graphs = [graph for graph in graphs if graph.is_alignable]
    if not graphs:
        return None
    hmm = None
    for iteration in range(_ITERATION_COUNT):
        paths = []
        for graph in graphs:
            path = run_viterbi(graph.nodes, compute_cumulative_scores(graph, hmm))
            if iteration < _UNIFORM_ITERATION_COUNT:
                path = _segment_phones_uniformly(graph.nodes, path)
            paths.append(path)
        hmm = estimate_hmm(graphs, paths)
    return hmm


def align_words(
    samples: Samples, pronunciations: Sequence[Pronunciation], hmm: MonophoneHmm
) -> list[Word] | None:
    """Force-align `pronunciations`. Return None if they are empty or too long for `samples`."""
    graph = _build_graph(samples, pronunciations)
    if not graph.is_alignable:
        return None
    path = run_viterbi(graph.nodes, compute_cumulative_scores(graph, hmm))
    times = (path * HOP_SAMPLES / SAMPLE_RATE).tolist()
    word_phones: list[list[Interval]] = [[] for _ in pronunciations]
    for node_range in _group_nodes_by_phone(graph.nodes):
        node = graph.nodes[node_range.start]
        if not node.is_pause:
            label = pronunciations[node.word_index].phones[node.phone_index]
            phone = Interval(times[node_range.start], times[node_range.stop], label)
            word_phones[node.word_index].append(phone)
    return [
        Word(phones[0].start, phones[-1].end, pronunciation.word, tuple(phones))
        for pronunciation, phones in zip(pronunciations, word_phones, strict=True)
    ]


def _build_graph(samples: Samples, pronunciations: Sequence[Pronunciation]) -> AlignmentGraph:
    return AlignmentGraph(compute_mfcc(samples), build_state_sequence(pronunciations))


def _group_nodes_by_phone(nodes: Sequence[StateNode]) -> list[range]:
    """Return the range of node indices of each phone and each pause."""
    ranges, start = [], 0
    for _, group in groupby(nodes, key=lambda node: (node.word_index, node.phone_index)):
        stop = start + len(list(group))
        ranges.append(range(start, stop))
        start = stop
    return ranges


def _segment_phones_uniformly(nodes: Sequence[StateNode], path: Boundaries) -> Boundaries:
    """Keep the phone boundaries of `path`, and divide each phone equally among its states."""
    edges = [node_range.start for node_range in _group_nodes_by_phone(nodes)] + [len(nodes)]
    return np.interp(range(len(path)), edges, path[edges]).round().astype(np.int64)
