import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.text.learn_vocabulary import learn_sentencepiece, learn_wordpiece
from input_pipeline.text.tokenizer import MAX_CHARACTERS, Framing, Tokenizer


class Numbers:
    size = 70_000

    def encode(self, texts):
        return [list(map(int, text.split())) for text in texts]


def counting(count):
    return " ".join(map(str, range(10, 10 + count)))


@pytest.mark.parametrize("count", [0, 5, 6, 7, 8, 80])
@pytest.mark.parametrize(("start", "end"), [((1,), (2,)), ((), (2,)), ((1, 3), (4, 2))])
def test_truncation_keeps_the_special_tokens(count, start, end):
    expected = [*[*start, *range(10, 10 + count)][: 8 - len(end)], *end]
    ids, lengths = Tokenizer(Numbers(), Framing(8, start, end))([counting(count), counting(99)])
    assert lengths.tolist() == [len(expected), 8]
    assert ids[0].tolist() == expected + [0] * (8 - len(expected))


def test_random_windows_reach_every_place_and_leave_short_captions_whole():
    tokenizer = Tokenizer(Numbers(), Framing(5, (1,), (2,)))
    pieces, shift = tokenizer.tokenize([counting(6), "69999"]), np.random.default_rng(0).random(100)
    ids, _ = tokenizer.frame(pieces, np.arange(100) % 2, shift)
    assert set(map(tuple, ids[::2])) == {(1, first, first + 1, first + 2, 2) for first in range(10, 14)}
    assert (ids[1::2] == [1, 69999, 2, 0, 0]).all()


def test_fill():
    ids, lengths = Tokenizer(Numbers(), Framing(4, end=(2,), fill=7))(["10", counting(9)])
    assert ids.tolist() == [[10, 2, 7, 7], [10, 11, 12, 2]] and lengths.tolist() == [4, 4]


def test_edges():
    assert Tokenizer(Numbers(), Framing(4))([""]).lengths.tolist() == [1]
    assert len(Tokenizer(Numbers(), Framing(4, (1,), (2,)))([]).ids) == 0
    ids, _ = Tokenizer(Numbers(), Framing(4))(list(map(str, range(20_000))))  # more than one chunk
    np.testing.assert_array_equal(ids[:, 0], np.arange(20_000))
    with pytest.raises(InputError, match="no room"):
        Tokenizer(Numbers(), Framing(2, (1,), (2,)))


def test_a_prefix_starts_each_text_and_each_random_window():
    words = learn_wordpiece(["query: a b c d e"], 100)
    plain = Tokenizer(words, Framing(6, words.start, words.end))
    prefixed = plain.with_prefix("query: ")
    np.testing.assert_equal(prefixed(["a b c", ""]), plain(["query: a b c", "query:"]))
    last_window = prefixed.frame(prefixed.tokenize(["a b c d e"]), np.array([0]), np.array([0.99]))
    np.testing.assert_equal(last_window, plain(["query: d e"]))
    with pytest.raises(InputError, match="no room beside the prefix"):
        plain.with_prefix("a b c d ")


@pytest.mark.parametrize("learn", [learn_wordpiece, learn_sentencepiece])
def test_huge_texts_and_lone_surrogates_are_read(learn):
    tokenizer = Tokenizer(learn(["a dog and a cat"], 30), Framing(8))
    assert len(tokenizer.tokenize(["a " * 26_000_000]).ids) <= MAX_CHARACTERS
    np.testing.assert_equal(tokenizer(["a \ud83d dog"]), tokenizer(["a \ufffd dog"]))
