"""A new vocabulary from the user's captions: lower-cased, with accents kept.

Learning is deterministic, so every host and every restart arrives at the same ids.
"""

import io
from collections.abc import Callable

import sentencepiece
from tokenizers import normalizers, trainers

from input_pipeline.errors import InputError
from input_pipeline.text.vocabulary import HuggingFaceVocabulary, SentencePieceVocabulary, Vocabulary, wordpiece

MAX_CAPTIONS = 1_000_000  # callers sample down to this: more costs memory and changes little


def learn_wordpiece(captions: list[str], size: int) -> Vocabulary:
    normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)])
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    learner = wordpiece({token: index for index, token in enumerate(special)}, normalizer)
    # The trainer would number these in hash order, and then break ties by number.
    letters = set().union(*map(normalizer.normalize_str, captions)) - {" "}
    inner = [f"##{letter}" for letter in sorted(letters)]
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=special + inner, show_progress=False)
    learner.train_from_iterator(captions, trainer)
    return HuggingFaceVocabulary(wordpiece(learner.get_vocab(with_added_tokens=False), normalizer))


def learn_sentencepiece(captions: list[str], size: int) -> Vocabulary:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(captions),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="nmt_nfkc_cf",
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"No SentencePiece vocabulary of text.vocab_size={size} could be learned: {error}") from None
    return SentencePieceVocabulary(model.getvalue())


LEARNERS: dict[str, Callable[[list[str], int], Vocabulary]] = {
    "wordpiece": learn_wordpiece,
    "sentencepiece": learn_sentencepiece,
}
