"""The parameters of token merging, which the ONNX encoder and the torch model share.

After one early encoder layer, a fraction of the pairs of adjacent encoder frames are each replaced
by their mean. The pairs of lowest cost are merged, where

    cost = squared distance of the two frames * exp(LOUDNESS_WEIGHT * their mean log-mel level)

A merged frame has a multiplicity of 2 (see `padding_compression`).
"""

LOUDNESS_WEIGHT = 1.2
