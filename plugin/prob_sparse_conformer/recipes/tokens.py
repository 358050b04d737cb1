"""Write the token list, and the BPE model if there is one."""

import io
import re
import shutil
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import sentencepiece

from prob_sparse_conformer.audio.corpora import Corpus
from prob_sparse_conformer.evaluation.scoring import APOSTROPHES, TAG, choose_metric
from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.recipes.workspace import RecipeError

MAX_UNKNOWN_FRACTION = 0.05  # of the training tokens; more means another language or another case


def learn_tokens(texts: Sequence[str], token_type: str, bpe_size: int, directory: Path) -> None:
    pieces = sorted(set(_split_characters(texts)))
    if token_type == "auto":
        # BPE needs a piece for every character, and room for longer ones.
        is_spaced_alphabet = choose_metric(texts) == "WER" and 2 * len(pieces) <= bpe_size
        token_type = "bpe" if is_spaced_alphabet else "char"
    if token_type == "bpe":
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=model,
                model_type="bpe",
                vocab_size=bpe_size,
                hard_vocab_limit=False,  # a small corpus gets as many pieces as it has
                character_coverage=1.0,
                bos_id=-1,
                eos_id=-1,
                minloglevel=2,
            )
        except RuntimeError as error:
            raise RecipeError(f"cannot learn {bpe_size} BPE pieces: {error}") from error
        (directory / "bpe.model").write_bytes(model.getvalue())
        bpe = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces = [bpe.id_to_piece(index) for index in range(len(bpe)) if index != bpe.unk_id()]
    _write_token_list(["<blank>", "<unk>", *pieces, "<sos/eos>"], directory)


def copy_tokens(model: ModelDirectory, texts: Sequence[str], directory: Path) -> None:
    """Copy the initial `model`'s tokens, if they cover `texts`."""
    pieces = _read_pieces(model)
    if model.get_choice("token_type", ("char", "bpe"), default="bpe") == "char":
        encoded = _split_characters(texts)
    else:
        shutil.copyfile(model.bpe_model, directory / "bpe.model")
        bpe = sentencepiece.SentencePieceProcessor(model_file=str(model.bpe_model))
        encoded = [piece for row in bpe.encode(texts, out_type=str) for piece in row]
    known = set(pieces)
    unknown = [piece for piece in encoded if piece not in known]
    examples = " ".join(list(dict.fromkeys(unknown))[:5])
    if len(unknown) > MAX_UNKNOWN_FRACTION * len(encoded):
        raise RecipeError(
            f"{model.root} cannot tokenize the transcripts: it lacks "
            f"{len(unknown) / len(encoded):.0%} of their tokens, such as {examples}"
        )
    if unknown:
        print(f"    {len(unknown)} of {len(encoded)} tokens will be learnt as <unk>: {examples}")
    _write_token_list(pieces, directory)


def normalize_transcripts(corpus: Corpus, model: ModelDirectory) -> Corpus:
    """Give the transcripts the model's case, and drop the punctuation that it has no token for."""
    known = set(re.sub(TAG, "", " ".join(_read_pieces(model))))

    def normalize_symbol(match: re.Match[str]) -> str:
        symbol = match[0]
        if len(symbol) > 1:  # a tag
            return symbol
        for form in (symbol, symbol.translate(APOSTROPHES), symbol.upper(), symbol.lower()):
            if known.issuperset(form):
                return form
        return " " if unicodedata.category(symbol).startswith("P") else symbol

    texts = (re.sub(rf"{TAG}|\S", normalize_symbol, x.text) for x in corpus.utterances)
    pairs = zip(corpus.utterances, texts, strict=True)
    return replace(corpus, utterances=[replace(x, text=" ".join(y.split())) for x, y in pairs])


def _read_pieces(model: ModelDirectory) -> list[str]:
    token_list = model.config["token_list"]
    return model.read_pieces(token_list) if isinstance(token_list, str) else token_list


def _split_characters(texts: Sequence[str]) -> list[str]:
    return ["<space>" if character == " " else character for text in texts for character in text]


def _write_token_list(pieces: Sequence[str], directory: Path) -> None:
    (directory / "tokens.txt").write_text("\n".join([*pieces, ""]), encoding="utf-8")
