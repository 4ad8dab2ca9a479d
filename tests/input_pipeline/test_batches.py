import numpy as np
import pytest
from PIL import Image

from input_pipeline.batches import Feed, HostSampler, batches
from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.errors import InputError
from input_pipeline.feeds import LiveImages, LiveTexts, StoredImages
from input_pipeline.host import Host
from input_pipeline.images import loader
from input_pipeline.images.augment import Augmentation
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.sampler import MixtureSampler, Sampler
from input_pipeline.sources import Options, mixture, read_pairs
from input_pipeline.text.packing import Shape
from input_pipeline.text.tokenizer import Framing, Tokenizer
from tests.hosts import on_hosts

ALONE = Host()
PLAIN = LiveImages(Preprocessing(4))


class Numbers:
    size, unknown, file_name = 1000, None, ""

    def encode(self, texts):
        return [list(map(int, text.split())) for text in texts]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """100 pairs. An image's first value and its caption's first piece are its number."""
    monkeypatch.setattr(loader, "tensorflow", lambda: None)  # slow to import; test_loader.py compares the two routes
    rng, lines = np.random.default_rng(0), ["image,text"]
    for index in range(100):
        pixels = rng.integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[0, 0, 0] = index
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png," + " ".join(map(str, range(index, index + 1 + index % 10))))
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    return tmp_path


def run(folder, steps, images=PLAIN, teacher=None, windows=False, limit=0.05, host=ALONE):
    pairs = read_pairs(str(folder / "pairs.csv"), Options(max_unreadable=limit))
    sampler = HostSampler(pairs, Sampler(pairs.picture, 20, 0, False), 4, host)
    texts = LiveTexts(sampler, Tokenizer(Numbers(), Framing(8, end=(999,))), windows)
    assert texts.truncated == 0.3
    return list(batches(sampler, steps, *(Feed(each, texts) for each in (images, teacher) if each)))


def arrays(batch):
    return [batch.student.image, *batch.student.text, *batch[2:6]]


def first_pieces(batch):
    text = batch.student.text
    return np.take_along_axis(text.ids.reshape(4, -1), text.start.reshape(4, -1), 1).ravel()


def test_batches_depend_on_neither_hosts_nor_the_first_step(folder):
    random = {"images": LiveImages(Preprocessing(4), Augmentation(0.5, True, 1)), "windows": True}
    whole = run(folder, range(7), **random)[3:]
    for count in 1, 2, 4:
        hosts = on_hosts(count, lambda host: run(folder, range(3, 7), host=host, **random))
        for batch, *shares in zip(whole, *hosts, strict=True):
            for array, *parts in zip(arrays(batch), *map(arrays, shares), strict=True):
                np.testing.assert_array_equal(array, np.concatenate(parts))


def test_unreadable_images_are_masked_and_named_once(folder, caplog):
    (folder / "13.png").unlink()
    (folder / "42.png").write_text("<html>")
    (folder / "77.png").write_bytes((folder / "77.png").read_bytes()[:60])
    kept = []
    for batch in run(folder, range(10)):
        np.testing.assert_array_equal(batch.student.image[batch.valid, 0, 0, 0], first_pieces(batch)[batch.valid])
        kept += batch.example[batch.valid].tolist()
    assert sorted(kept) == sorted(2 * [index for index in range(100) if index not in (13, 42, 77)])
    assert [caplog.text.count(f"{index}.png") for index in (13, 42, 77)] == [1, 1, 1]
    with pytest.raises(InputError, match="More than 2% of the 100 images"):
        run(folder, range(5), limit=0.02)


def test_no_readable_image_is_an_error_under_any_limit(folder, caplog):
    for file in folder.glob("*.png"):
        file.unlink()
    with pytest.raises(InputError, match="cannot be read"):
        run(folder, range(5), limit=1)
    assert len(caplog.records) == 20


def test_a_stored_student_and_a_live_teacher_see_the_same_pairs(folder):
    store = Store(folder / "store", Provenance("", {}, {}, 1, "float16"))
    identities = read_pairs(str(folder / "pairs.csv"), Options()).pictures.identities
    store.append(identities[:0:-1], np.arange(99, 0, -1.0)[:, None])
    store.refresh()
    for batch in run(folder, range(5), StoredImages(store), PLAIN):
        np.testing.assert_array_equal(batch.valid, batch.example != 0)
        for numbers in batch.student.image[:, 0], batch.teacher.image[:, 0, 0, 0], first_pieces(batch), batch.group:
            np.testing.assert_array_equal(numbers, batch.example)


@pytest.mark.parametrize("alternate", [False, True])
def test_joint_batches_bring_each_text_of_an_image_on_any_hosts(folder, alternate):
    """Text k of image n starts with 100 * (k + 1) + n. Images from 50 on have a plain caption."""
    rows = [[f"{n}.png", *(f"{100 * (k + 1) + n}" * ((n + k) % 3 > 0) for k in range(3))] for n in range(50)]
    (folder / "yfcc.csv").write_text("\n".join(map(",".join, [["image", "title", "description", "tags"], *rows])))
    (folder / "plain.csv").write_text("\n".join(["image,title", *(f"{n}.png,{100 + n} 1 2" for n in range(50, 100))]))
    pairs = mixture.read_all(f"{folder}/yfcc.csv::{folder}/plain.csv", Options(yfcc=True))

    def fed(steps, host=ALONE):
        order = MixtureSampler(np.split(pairs.picture, [100]), [1, 1], 20, 0, True, alternate=alternate)
        sampler = HostSampler(pairs, order, 4, host, joint=True)
        return list(
            batches(sampler, steps, Feed(PLAIN, LiveTexts(sampler, Tokenizer(Numbers(), Framing(8, end=(999,))))))
        )

    whole = fed(range(4))
    assert [len(batch.student.texts) for batch in whole] == ([1, 3, 1, 3] if alternate else [3] * 4)
    for batch in whole:
        number = batch.student.image[:, 0, 0, 0].astype(int)
        for k, text in enumerate(batch.student.texts):
            has = np.where(number < 50, (number + k) % 3 > 0, k == 0)
            first = np.take_along_axis(text.ids.reshape(4, -1), text.start.reshape(4, -1), 1).ravel()
            np.testing.assert_array_equal(first, np.where(has, 100 * (k + 1) + number, 999))
            np.testing.assert_array_equal(True if batch.has_text is None else batch.has_text[:, k], has)
    halves = on_hosts(2, lambda host: fed(range(3, 4), host)[0])
    for part in lambda b: b.student.image, lambda b: b.has_text, lambda b: b.student.texts[2].length:
        np.testing.assert_array_equal(part(whole[3]), np.concatenate(list(map(part, halves))))


def test_when_one_host_overflows_all_take_the_larger_shape(folder):
    pairs = read_pairs(str(folder / "pairs.csv"), Options())

    def shapes(host):
        sampler = HostSampler(pairs, Sampler(pairs.picture, 20, 0, False), 4, host)
        texts = LiveTexts(sampler, Tokenizer(Numbers(), Framing(8, end=(999,))))
        texts._shapes = {"0 of 1": Shape(2, 16)}
        own = [texts.place(sampler, step)[1][0] >= 32 for step in range(100)]
        return own, [text.ids.shape[0] > 2 for (text,) in texts(sampler, range(100))]

    own, taken = zip(*on_hosts(4, shapes), strict=True)
    assert own[0] != own[1] and all(each == np.any(own, axis=0).tolist() for each in taken) and not all(taken[0])
