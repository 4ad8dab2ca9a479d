"""What is timed, at which shapes and with which settings. Nothing here imports JAX or PyTorch."""

from dataclasses import dataclass, replace

WIDTHS = {"Ti": 192, "S": 384, "M": 512, "B": 768}  # each has heads of 64 and an MLP of four times the width
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINO = "facebook/dinov2-small"

_WHAT = {
    "live": "LiT step, {image} locked, {text}",
    "stored": "LiT step from stored embeddings, {text}",
    "loop": "The command line's loop from a store, {text}",
    "embed": "Embedding, {image}",
    "clip": "CLIP step from scratch, {image}, {text}",
    "loss": "Loss and gradients, d = {width}",
    "small": "`lit_small`'s step, MiniLM-L{depth}, real captions of up to {tokens} tokens",
    "images": "`encode_images` on files, DINOv2-small of depth {depth} at {pixels} px",
    "fill": "Image files into a store, DINOv2-small of depth {depth} at {pixels} px",
    "captions": "`encode_texts` on real captions, MiniLM-L{depth}",
    "product": "One square matrix product",
}


@dataclass(frozen=True)
class Work:
    kind: str  # one of _WHAT
    batch: int
    image: str = "B"
    text: str = "B"
    depth: int = 12
    pixels: int = 224
    patch: int = 16
    tokens: int = 16
    vocabulary: int = 32_000
    microbatches: int = 1
    real_lengths: bool = False  # those of the data's captions. Otherwise every caption fills all its tokens.
    peer: str = ""  # the work whose PyTorch side it is compared with, pair for pair, if not its own

    @property
    def width(self) -> int:
        """The width of the shared space."""
        return WIDTHS[self.text]

    def __str__(self) -> str:
        image = f"ViT-{self.image}/{self.patch} of depth {self.depth} at {self.pixels} px"
        text = f"text {self.depth} x {self.width}, {'real lengths up to' if self.real_lengths else 'all'} {self.tokens}"
        what = _WHAT[self.kind].format_map(vars(self) | {"image": image, "text": f"{text} tokens", "width": self.width})
        description = f"{what}, {self.batch:,} a call"
        if self.microbatches > 1:
            description += f" in {self.microbatches} microbatches"
        return description


_CLIP = Work("clip", 1024, "B", "M", patch=32, tokens=77, vocabulary=49_408)
_DEVICE = {
    "A": Work("live", 4096),
    "B": Work("stored", 4096),
    "C": Work("stored", 32_768, microbatches=8, peer="B"),
    "D": Work("embed", 1024),
    "E": _CLIP,
    "F": replace(_CLIP, real_lengths=True, peer="E"),
    "G": Work("loss", 32_768),
    # These run only when they are named.
    "small": Work("small", 256, "S", "S", depth=6, tokens=24, real_lengths=True),
    "images": Work("images", 1024, pixels=112),
    "fill": Work("fill", 1024, pixels=112, peer="images"),
    "captions": Work("captions", 4096, depth=6, tokens=24),
    "product": Work("product", 8192),
    "loop": Work("loop", 4096, peer="B"),
    "B_real": Work("stored", 4096, tokens=64, real_lengths=True, peer="B"),
    "C_million": Work("stored", 2**20, microbatches=256, peer="B"),
}
# On a few cores compiling takes longer than running, so these are shallow as well as narrow.
_SHALLOW = {"A": 32, "B": 128, "B_real": 128, "C": 256, "D": 32, "E": 32, "F": 32, "loop": 128}
_CPU = {
    **{
        name: replace(_DEVICE[name], batch=n, image="S", text="S", depth=3, vocabulary=8000)
        for name, n in _SHALLOW.items()
    },
    **{name: replace(_DEVICE[name], batch=n) for name, n in {"G": 4096, "small": 256, "product": 2048}.items()},
    **{name: replace(_DEVICE[name], batch=n) for name, n in {"images": 128, "fill": 128, "captions": 1024}.items()},
}
_TINY = {
    name: replace(work, batch=16, image="Ti", text="Ti", depth=1, pixels=32, vocabulary=100)
    for name, work in _CPU.items()
}
SHAPES = {"device": _DEVICE, "cpu": _CPU, "tiny": _TINY}

CHECKED = ("B", "E", "D", "G", "C", "F", "A")  # by default, the most important first
PROFILED = ("B", "E")
TARGETS = {"B": 1.3, "C": 1.0, "D": 1.1, "E": 1.05, "F": 1.6, "G": 2.5}  # on a GPU, over compiled PyTorch


def settings(shapes: str, backend: str, kernels: list[str]) -> dict[str, tuple[str, ...]]:
    """Returns the candidate settings, each with the works that it is tried on."""
    if shapes == "tiny":  # one of each kind
        return {"precision=bfloat16": ("D",), "--xla_cpu_prefer_vector_width=128": ("G",)}
    if backend == "cpu":
        return {"precision=bfloat16": tuple(_CPU)}
    towers = tuple(name for name in CHECKED if name != "G")
    tried = {f"kernels={name}": towers for name in ("plain", *kernels)} if kernels else {}
    if backend == "gpu":
        tried["compute.position_major=false"] = tuple(name for name in towers if name != "D")  # it is for short rows
        tried["--xla_gpu_enable_triton_gemm=false"] = CHECKED  # cuBLAS does every product
        tried["--xla_gpu_enable_command_buffer="] = CHECKED  # no CUDA graphs
    return tried | {"scan_layers=true": towers}
