"""Prob-sparse attention: its options, its definition (`reference`) and its `backends`.

docs/architecture.md defines the terms chunk, pool and tile. These are the shape letters, here and
in the encoders:

    B  utterances            H  heads                  d  head width       D  model width
    T  frames with padding   L  frames of one utterance
    N  chunks                C  frames in a chunk      Q  frames in all chunks (N * C)
    W  keys in a chunk's context                       A  active queries in a chunk
    P  frames in a pool                                S  half the rows of a position table
    e  width of a position query: d, or 2d under legacy positions
"""
