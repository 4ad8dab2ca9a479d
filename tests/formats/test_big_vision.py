"""The .npz files, and fetching the published ones from a stand-in on loopback."""

import dataclasses
import functools
import http.server
import threading

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

import lit_jax
from input_pipeline.errors import InputError
from input_pipeline.text.learn_vocabulary import learn_sentencepiece
from lit_jax import formats
from lit_jax.formats import big_vision, big_vision_names, layout, published
from lit_jax.models import two_tower
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.transformer import TransformerSpec
from tests import towers, toys
from tests.bucket import bucket  # noqa: F401


# Linen names these layers as it named those in the released files.
class MlpBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Dense(20)(x))
        return nn.Dense(16)(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return x + MlpBlock()(nn.LayerNorm()(x))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.LayerNorm(name="encoder_norm")(Block(name="encoderblock_1")(Block(name="encoderblock_0")(x)))


class ImageLike(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (8, 8), 8, name="embedding")(x).reshape(len(x), 4, 16)
        x += self.param("pos_embedding", nn.initializers.zeros, (1, 4, 16))
        token = self.param("cls", nn.initializers.zeros, (1, 1, 16))
        return Encoder(name="Transformer")(jax.numpy.concatenate([token.repeat(len(x), 0), x], 1))[:, 0]


class Text(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(40, 16)(ids) + self.param("pos_embedding", nn.initializers.zeros, (1, 6, 16))
        return nn.Dense(16, name="head")(Encoder()(x)[:, -1])


class LiT(nn.Module):
    @nn.compact
    def __call__(self, pixels, ids):
        self.param("t", nn.initializers.zeros, (1,))
        both = ImageLike(name="img")(pixels / 127.5 - 1), Text(name="txt")(ids)
        return [x / jax.numpy.linalg.norm(x, axis=1, keepdims=True) for x in both]


@pytest.fixture(scope="module")
def arrays():
    shapes = jax.eval_shape(LiT().init, jax.random.key(0), towers.pixels(16), np.zeros((1, 6), int))
    return towers.random_weights(flatten_dict(shapes["params"], sep="/"))


def save(arrays, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    path.with_suffix(".model").write_bytes(learn_sentencepiece(["red cat", "grey dog"], 30).to_bytes())
    return str(path)


def test_a_whole_model_equals_linen(arrays, tmp_path):
    model = lit_jax.load(save(arrays, tmp_path / "lit.npz"))
    cut = model.bundle.tokenizer.vocabulary.encode(["cat", "grey dog " * 9])
    ids = np.array([[*pieces[:5], *[1] * 6][:6] for pieces in cut])
    params = {"params": unflatten_dict(arrays, sep="/")}
    images, texts = jax.jit(LiT().apply)(params, towers.pixels(16), ids)
    np.testing.assert_allclose(model.encode_images(towers.pixels(16)), images, atol=1e-5)
    np.testing.assert_allclose(model.encode_texts(["Cat", "grey dog " * 9]), texts, atol=1e-5)
    assert model.scale == pytest.approx(np.exp(arrays["t"][0]))


def scanned(arrays):
    blocks = {name: x for name, x in arrays.items() if "block_0/" in name}
    stacks = {
        n.replace("block_0", "block"): np.stack([x, arrays[n.replace("block_0", "block_1")]]) for n, x in blocks.items()
    }
    return stacks | {name: x for name, x in arrays.items() if "encoderblock" not in name}


def renamed(arrays, old, new):
    return {name.replace(old, new): x for name, x in arrays.items()}


@pytest.mark.parametrize(
    "variant",
    [
        scanned,
        lambda arrays: {f"params/{name}": x for name, x in arrays.items()} | {"opt/count": np.ones(1, int)},
        lambda arrays: {f"opt/target/{name}": x for name, x in arrays.items()},
        lambda arrays: renamed(renamed(arrays, "LayerNorm_1", "LayerNorm_2"), "MlpBlock_0", "MlpBlock_3"),
        lambda arrays: renamed(arrays, "img/pos_embedding", "img/Transformer/pos_embedding"),
        lambda arrays: {name: x.astype(ml_dtypes.bfloat16) for name, x in arrays.items()},
        lambda arrays: (
            arrays
            | dict.fromkeys(["txt/pos_embedding", "txt/Encoder_0/pos_embedding"], arrays["txt/pos_embedding"] / 2)
        ),
    ],
)
def test_every_spelling_gives_the_same_model(arrays, tmp_path, variant):
    arrays = {name: x.astype(ml_dtypes.bfloat16).astype(np.float32) for name, x in arrays.items()}
    wanted, found = (formats.load_model(save(x, tmp_path / "lit.npz")) for x in (arrays, variant(arrays)))
    assert found.spec == wanted.spec
    np.testing.assert_equal(found.weights, wanted.weights)


def test_a_mixer_and_a_bert_come_back_as_they_were_written(tmp_path):
    bert = TransformerSpec(128, 1, 2, 8, norm_epsilon=1e-12, post_norm=True, input_norm=True)
    heads = (two_tower.HeadSpec("linear", width, 6, bias=True) for width in (16, 128))
    spec = two_tower.TwoTowerSpec(MixerSpec(16, 2, 5, 7, 24, 8), TextSpec(bert, 200, 20, "first", segments=2), *heads)
    model = dataclasses.replace(toys.model(), spec=spec, weights=towers.random_weights(two_tower.shapes(spec)))
    np.savez(tmp_path / "lit.npz", **big_vision.model_weights(model))
    (tmp_path / "lit.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ncat\n")
    found = formats.load_model(str(tmp_path / "lit.npz"))
    assert found.spec == spec
    np.testing.assert_equal(found.weights, model.weights)
    assert found.tokenizer(["Cat " * 20]).ids.tolist() == [[2] + [4] * 15]


def test_bad_files_are_refused(arrays, tmp_path):
    path = tmp_path / "lit.npz"
    for bad, message in [
        (renamed(arrays, "head/bias", "head/offset"), "txt/head/offset is not used"),
        (arrays | {"img/pre_logits/bias": np.ones(16)}, "img/pre_logits/bias is not used"),
        (arrays | {"img/cls": np.ones(16)}, r"cls has shape \(16,\), not \(1, 1, 16\)"),
        ({name: x for name, x in arrays.items() if name != "t"}, "t is missing"),
        (renamed(arrays, "img/embedding", "img/stem"), "embedding/kernel is missing"),
        (layout.under("img/", arrays), "no text tower"),
        (arrays | {"t": np.array([{}])}, "cannot be read"),  # pickled
    ]:
        with pytest.raises(InputError, match=message):
            formats.load_model(save(bad, path))
    save(arrays, path)
    path.with_suffix(".model").unlink()
    with pytest.raises(InputError, match=r"beside it, as lit\.model"):
        formats.load_model(str(path))
    for content in (path.read_bytes()[:999], b"<html>", b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match="cannot be read"):
            formats.load_image_tower(str(path))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("LiT-B16B", 195_871_489),
        ("LiT-B16B_2", 195_280_897),
        pytest.param("LiT-L16L", 638_443_521, marks=pytest.mark.heavy),
        pytest.param("LiT-L16S", 331_140_353, marks=pytest.mark.heavy),
        pytest.param("LiT-L16Ti", 311_913_089, marks=pytest.mark.heavy),
    ],
)
def test_the_released_models_have_the_published_counts(name, count):
    spec = formats.load_model(name, weights=False).spec
    assert sum(like.size for like in two_tower.shapes(spec).values()) == count
    shapes = layout.their_shapes(big_vision_names.model_places(spec))
    assert big_vision.model_spec(name, {key: np.broadcast_to(0, x.shape) for key, x in shapes.items()}) == spec


@pytest.fixture
def storage(tmp_path, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            server.asked.append(self.path)
            target.write(source.read(server.cut_at))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.asked, server.cut_at = [], -1
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(published, "STORAGE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("LIT_JAX_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_published_files_are_fetched_once_and_whole(arrays, tmp_path, storage):
    wanted = formats.load_model(save(arrays, tmp_path / "vit_models/lit/LiT-L16Ti.npz"))
    storage.cut_at = 99
    with pytest.raises(InputError, match="bytes early"):
        formats.load_image_tower("LiT-L16Ti")
    storage.asked, storage.cut_at = [], -1
    for name in ("LiT-L16Ti", "lit-l16ti", "gs://vit_models/lit/LiT-L16Ti.npz"):
        np.testing.assert_equal(formats.load_model(name).weights, wanted.weights)
    assert storage.asked == ["/vit_models/lit/LiT-L16Ti.model", "/vit_models/lit/LiT-L16Ti.npz"]
    with pytest.raises(InputError, match=r"404.*download it to"):
        formats.load_image_tower("gs://bit_models/BiT-M-R50x1.npz")


@pytest.mark.parametrize(
    ("name", "width", "size"),
    [
        ("vit_models/augreg/L_16-i21k-300ep-lr_0.001-aug_strong1-wd_0.1-do_0.0-sd_0.0.npz", 1024, 224),
        ("vit_models/augreg/S_32-i21k-300ep--imagenet2012-steps_20k-lr_0.03-res_384.npz", 384, 384),
        ("bit_models/BiT-M-R101x3.npz", 6144, 224),
        ("mixer_models/imagenet21k/Mixer-B_16.npz", 768, 224),
    ],
)
def test_published_towers_are_outlined_by_name(storage, name, width, size):
    tower = formats.load_image_tower(f"gs://{name}", weights=False)
    assert (tower.spec.width, tower.preprocessing.size) == (width, size)


def test_models_load_from_a_users_bucket(arrays, toy, tmp_path, bucket):  # noqa: F811
    wanted = formats.load_model(save(arrays, tmp_path / "mine/lit.npz"))
    bucket.put_folder(tmp_path / "mine", "mine")
    bucket.put_folder(toy.model, "run/model")
    np.testing.assert_equal(formats.load_model("gs://bucket/mine/lit.npz").weights, wanted.weights)
    np.testing.assert_equal(formats.load_model("gs://bucket/run").weights, toys.model().weights)
