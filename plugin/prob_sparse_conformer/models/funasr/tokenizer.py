"""ESPnet's ways between text and tokens, as a FunASR tokenizer.

FunASR's own would fine-tune on the wrong labels: `CharTokenizer` drops the spaces between words,
and `SentencepiecesTokenizer` numbers the pieces as the BPE model does, not as the token list.
"""

from collections.abc import Iterable
from typing import Any

from funasr.tokenizer.abs_tokenizer import BaseTokenizer
from funasr.tokenizer.sentencepiece_tokenizer import SentencepiecesTokenizer

from prob_sparse_conformer.common.checks import require_choice
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.standalone.text import join_marked, join_subwords

SPACE = "<space>"
# `pieces` are sentencepiece's, with no BPE model to cut text with.
TOKEN_TYPES = ("char", "word", "phn", "bpe", "pieces")


class TokenListTokenizer(BaseTokenizer):
    def __init__(self, token_type: str, bpemodel: str = "bpe.model", **conf: Any) -> None:
        require_choice("token_type", token_type, TOKEN_TYPES)
        super().__init__(**conf)
        self.token_type = token_type
        if token_type == "bpe":
            self.bpe = SentencepiecesTokenizer(bpemodel)

    def text2tokens(self, line: str) -> list[str]:
        if self.token_type == "bpe":
            return self.bpe.text2tokens(line)
        if self.token_type == "char":
            space = [SPACE] if SPACE in self.token2id else []  # Chinese models have none
            return [token for word in line.split() for token in (*space, *word)][len(space) :]
        if self.token_type == "pieces":
            raise ModelError(
                "this model has no BPE model to cut text with, so it cannot be trained"
            )
        return line.split()

    def tokens2text(self, tokens: Iterable[str]) -> str:
        if self.token_type == "bpe":
            return self.bpe.tokens2text(tokens)
        if self.token_type in ("word", "phn"):
            return join_subwords(tokens)
        return join_marked(tokens)
