"""A left-to-right monophone hidden Markov model (HMM): topology, Viterbi search and estimation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from phoneprune_edge.phonetics.alignment import UNKNOWN_PHONE
from phoneprune_edge.phonetics.features import Features, FloatArray
from phoneprune_edge.phonetics.g2p import Pronunciation
from phoneprune_edge.phonetics.manners import (
    MANNERS,
    SILENCE,
    classify_manner,
    compute_manner_log_likelihoods,
)

Boundaries = NDArray[np.int64]  # the first frame of each node, followed by the frame count

# Transition penalties, in log likelihood.
PAUSE_PENALTY = 12  # for a pause between words, so that a stop closure is not labelled as one
SINGLE_FRAME_PENALTY = 4  # for a one-frame state, so that a poor model cannot collapse a word

_STATES_PER_PHONE = 3  # each lasts at least one frame
# A pause also contains breaths and clicks, so silence has one Gaussian for each energy range.
_SILENCE_ENERGY_THRESHOLDS = (0.12, 0.3)
_SILENCE_COMPONENT_COUNT = len(_SILENCE_ENERGY_THRESHOLDS) + 1
_PRIOR_FRAME_COUNT = 30  # MAP prior weight: with this many frames, a state and its manner tie
_GARBAGE_QUANTILE = 0.85  # an unknown word scores as this quantile of all states in the frame


class State(NamedTuple):
    phone: str  # without primary or secondary stress; or a manner of articulation
    position: int  # within the phone


_PAUSE_STATE = State(SILENCE, 0)
_GARBAGE_STATE = State(UNKNOWN_PHONE, 0)


@dataclass(frozen=True)
class StateNode:
    """One occurrence of a state in an utterance's linear graph. A pause has indices of -1."""

    state: State
    word_index: int = -1
    phone_index: int = -1

    @property
    def is_pause(self) -> bool:
        return self.state == _PAUSE_STATE


@dataclass(frozen=True)
class MonophoneHmm:
    """One Gaussian per state with a tied covariance, so the log likelihood is linear in MFCCs."""

    state_indices: dict[State, int]
    weights: FloatArray  # (states, MFCC dimensions)
    biases: FloatArray  # (states,)


@dataclass(frozen=True)
class AlignmentGraph:
    """An utterance's features, and the state sequence of its transcript."""

    features: Features
    nodes: list[StateNode]

    @property
    def is_alignable(self) -> bool:
        """Whether there is a phone, and there are more frames than mandatory states."""
        return 0 < sum(not node.is_pause for node in self.nodes) < len(self.features.mfcc)


def build_state_sequence(pronunciations: Sequence[Pronunciation]) -> list[StateNode]:
    """Return the states of the words in order, with an optional pause around each word."""
    nodes = [StateNode(_PAUSE_STATE)]
    for word_index, pronunciation in enumerate(pronunciations):
        for phone_index, phone in enumerate(pronunciation.phones):
            if phone == UNKNOWN_PHONE:  # assume one phone per character
                states = [_GARBAGE_STATE] * (_STATES_PER_PHONE * len(pronunciation.word))
            else:
                states = _list_states(phone.rstrip("12") or phone)
            nodes += [StateNode(state, word_index, phone_index) for state in states]
        nodes.append(StateNode(_PAUSE_STATE))
    return nodes


def compute_cumulative_scores(graph: AlignmentGraph, hmm: MonophoneHmm | None) -> list[FloatArray]:
    """Return the prefix sums, over frames and starting at 0, of each node's log likelihood.

    A state that `hmm` lacks backs off to its manner. If `hmm` is None, all states use the fixed
    manner priors.
    """
    if hmm is None:
        log_likelihoods = compute_manner_log_likelihoods(graph.features.band_energies)
        indices = {
            state: index for index, manner in enumerate(MANNERS) for state in _list_states(manner)
        }
    else:
        log_likelihoods = hmm.weights @ graph.features.mfcc.T + hmm.biases[:, None]
        indices = hmm.state_indices
    silence_indices = [indices[State(SILENCE, i)] for i in range(_SILENCE_COMPONENT_COUNT)]
    pause_scores = log_likelihoods[silence_indices].max(0)
    garbage_scores = np.quantile(log_likelihoods, _GARBAGE_QUANTILE, axis=0, method="lower")
    scores = np.vstack([log_likelihoods, pause_scores, garbage_scores])
    indices = indices | {_PAUSE_STATE: -2, _GARBAGE_STATE: -1}
    cumulative_scores = np.pad(scores.cumsum(1), ((0, 0), (1, 0)))
    states = (node.state for node in graph.nodes)
    return [cumulative_scores[indices[s if s in indices else _get_manner_state(s)]] for s in states]


def run_viterbi(nodes: Sequence[StateNode], cumulative_scores: Sequence[FloatArray]) -> Boundaries:
    """Return the best path through `nodes`, given the result of `compute_cumulative_scores`.

    The recursion loops over nodes and is vectorized over frames. Only a pause may have no frames.
    """
    # path_scores[t] is the best score of the nodes so far on the first t frames.
    path_scores = np.full(len(cumulative_scores[0]), -np.inf)
    path_scores[0] = 0
    trellis = []
    for index, (node, cumulative) in enumerate(zip(nodes, cumulative_scores, strict=True)):
        previous_scores = path_scores
        # A node on frames [s, t) adds cumulative[t] - cumulative[s], so the best start frame s
        # is a running maximum of entry_scores.
        entry_scores = previous_scores - cumulative
        path_scores = np.empty_like(previous_scores)
        path_scores[0] = -np.inf
        path_scores[1:] = entry_scores[:-1] - SINGLE_FRAME_PENALTY
        np.maximum(path_scores[2:], np.maximum.accumulate(entry_scores[:-2]), out=path_scores[2:])
        path_scores += cumulative
        is_skipped = None
        if node.is_pause:
            if 0 < index < len(nodes) - 1:
                path_scores -= PAUSE_PENALTY
            is_skipped = previous_scores >= path_scores
            path_scores = np.maximum(previous_scores, path_scores)
        trellis.append((entry_scores, is_skipped))

    frame = len(path_scores) - 1
    boundaries = [frame]
    for entry_scores, is_skipped in reversed(trellis):
        if is_skipped is None or not is_skipped[frame]:
            entry_scores[frame - 1] -= SINGLE_FRAME_PENALTY
            frame = int(entry_scores[:frame].argmax())
        boundaries.append(frame)
    return np.array(boundaries[::-1])


def estimate_hmm(graphs: Sequence[AlignmentGraph], paths: Sequence[Boundaries]) -> MonophoneHmm:
    """Estimate the Gaussians from the frames that `paths[i]` assigns to the nodes of `graphs[i]`.

    Each mean is a MAP estimate whose prior is the pooled mean of the state's manner.
    """
    manner_states = [state for manner in MANNERS for state in _list_states(manner)]
    phone_states = sorted({node.state for g in graphs for node in g.nodes} - {_PAUSE_STATE})
    indices = {state: index for index, state in enumerate(manner_states + phone_states)}
    labels = np.concatenate(
        [_label_frames(graph, path, indices) for graph, path in zip(graphs, paths, strict=True)]
    )
    mfcc = np.concatenate([graph.features.mfcc for graph in graphs]).astype(np.float64)
    counts = np.bincount(labels, minlength=len(indices))[:, None]
    sums = np.stack([np.bincount(labels, column, len(indices)) for column in mfcc.T], axis=1)

    parent_states = manner_states + [_get_manner_state(state) for state in phone_states]
    parent_indices = np.array([indices[state] for state in parent_states])
    has_same_parent = np.equal.outer(parent_indices, parent_indices)
    prior_means = (has_same_parent @ sums + mfcc.mean(0)) / (has_same_parent @ counts + 1)
    means = (sums + _PRIOR_FRAME_COUNT * prior_means) / (counts + _PRIOR_FRAME_COUNT)

    residuals = mfcc - means[labels]
    scatter = residuals.T @ residuals + np.diag(_PRIOR_FRAME_COUNT * mfcc.var(0) + 1e-9)
    covariance = scatter / (len(labels) + _PRIOR_FRAME_COUNT)
    weights = np.linalg.solve(covariance, means.T).T
    return MonophoneHmm(indices, weights, biases=-(weights * means).sum(1) / 2)


def _label_frames(
    graph: AlignmentGraph, path: Boundaries, indices: dict[State, int]
) -> NDArray[np.int64]:
    """Return each frame's state index. A pause frame gets the silence component of its energy."""
    labels = np.repeat([indices[node.state] for node in graph.nodes], np.diff(path))
    components = np.digitize(graph.features.band_energies.mean(1), _SILENCE_ENERGY_THRESHOLDS)
    return np.where(labels == indices[_PAUSE_STATE], labels + components, labels)


def _list_states(phone: str) -> list[State]:
    return [State(phone, position) for position in range(_STATES_PER_PHONE)]


def _get_manner_state(state: State) -> State:
    return State(classify_manner(state.phone), state.position)
