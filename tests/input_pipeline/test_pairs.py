import numpy as np
import pyarrow as pa
import pytest

from input_pipeline.errors import InputError
from input_pipeline.pairs import ImageFiles, Pairs


def files(base, names):
    return ImageFiles("source", str(base), pa.array(names), 0.5)


def pairs_in(base):
    """Two captions an image, two images a group. A caption is the number of its pair."""
    pictures = files(base, [f"{index}.jpg" for index in range(100)])
    return Pairs(pictures, np.arange(200) // 2, pa.array(map(str, range(200))), np.arange(100) // 2)


def numbers(pairs):
    return np.array(pairs.captions.to_pylist(), int)


def test_shares_nest_and_keep_whole_images():
    shares = [pairs_in(".").subset(share, 0) for share in (0.001, 0.1, 0.5, 1)]
    assert list(map(len, shares)) == [2, 20, 100, 200]
    assert set(numbers(shares[0])) < set(numbers(shares[1])) < set(numbers(shares[2]))
    for share in shares:
        assert [share.pictures.name(p) for p in share.picture] == [f"{n // 2}.jpg" for n in numbers(share)]
    assert set(numbers(pairs_in(".").subset(0.1, 1))) != set(numbers(shares[1]))


def test_noise_moves_captions_and_says_which_are_wrong():
    noisy, wrong = pairs_in(".").with_noise(0.4, 0)
    assert sorted(numbers(noisy)) == list(range(200)) and 72 < wrong.sum() <= 80
    np.testing.assert_array_equal(wrong, numbers(noisy) // 4 != np.arange(200) // 4)
    assert not pairs_in(".").with_noise(0, 0)[1].any()


def test_the_digest_follows_content_and_not_place():
    assert pairs_in("here").digest() == pairs_in("there").digest() != pairs_in("here").with_noise(0.1, 0)[0].digest()


def test_identities_follow_the_file_and_not_its_spelling(tmp_path, caplog):
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "a.jpg").write_bytes(b"1")
    direct, linked, absent = files(tmp_path, ["a.jpg", "link/a.jpg", "b.jpg"]).identities.tolist()
    assert direct == linked != absent == [0, 0] and "b.jpg" in caplog.text
    (tmp_path / "a.jpg").write_bytes(b"22")
    assert files(tmp_path, ["a.jpg"]).identities.tolist() != [direct]


def test_escape_codes_in_a_name_are_spelled_out(tmp_path, caplog):
    name = "\x1b]0;title\x07\x9b2J\r\u202eniño.jpg"
    with pytest.raises(InputError) as error:
        files(tmp_path, [name, "other.jpg"]).identities  # noqa: B018
    for message in str(error.value), caplog.messages[0]:
        assert message.isprintable() and r"\x1b]0;title\x07\x9b2J\r\u202eniño.jpg" in message


def test_a_share_has_a_limit_of_unreadable_images_of_its_own(tmp_path, caplog):
    names = [f"{picture}.jpg" for picture in np.unique(numbers(pairs_in(".").subset(0.1, 0)) // 2)]
    for name in names[1:]:  # nine tenths of the source are missing, but one of the share
        (tmp_path / name).touch()
    pictures = pairs_in(tmp_path).subset(0.1, 0).pictures
    assert pictures.identities.any(axis=1).tolist() == [False] + [True] * 9
    assert len(caplog.records) == 1 and names[0] in caplog.text
    with pytest.raises(InputError, match="50% of the 10 images"):
        pictures.unreadable.note_faults(range(6), ["damaged"] * 6)
