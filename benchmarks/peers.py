"""The same works in PyTorch: open_clip's model and loss, or Transformers' BERT, in a bare loop."""

import math
import timeit
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import captions
from benchmarks.timing import Measurement, Step, medians
from benchmarks.works import DINO, MINILM, WIDTHS, Job


def measure(job: Job) -> list[Measurement]:
    gpu = job.backend != "cpu"
    if gpu and not torch.cuda.is_available():
        raise RuntimeError("PyTorch has no GPU")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # as open_clip's trainer does
    with torch.device("cuda" if gpu else "cpu"):
        kinds = {"embed": _embed, "loss": _loss, "small": _small, "clip": _scratch, "fill": _files, "encode": _files}
        step = kinds.get(job.work.kind, _lit)(job)
    (seconds,) = medians(job, lambda _: gpu and torch.cuda.synchronize(), step)
    return [Measurement(seconds, torch.cuda.max_memory_allocated() if gpu else None)]


def product_rate(backend: str) -> float:
    """As `hardware.local_flops` measures XLA's."""
    size, device, dtype = (2048, "cpu", torch.float32) if backend == "cpu" else (8192, "cuda", torch.bfloat16)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=50))


def _lit(job: Job) -> Step:
    from open_clip.loss import ClipLoss

    work, model = job.work, _clip(job)
    model.lock_image_tower()
    update = _optimizer(model)
    image_tower, text_tower = _ready(job, model.encode_image), _ready(job, model.encode_text)
    loss = _ready(job, ClipLoss(cache_labels=True))
    images = _pixels(job) if work.kind == "live" else torch.randn(work.batch, work.width)
    ids = torch.randint(work.vocabulary, (work.batch, work.tokens))

    def backward(text: Tensor) -> None:
        with torch.no_grad():
            image = image_tower(images, True) if work.kind == "live" else functional.normalize(images)
        loss(image, text, model.logit_scale.exp()).backward()

    def whole(_: int) -> None:
        backward(text_tower(ids, True))
        update()

    def cached(_: int) -> None:
        """A gradient cache: the loss's gradient at the embeddings, then each part again with that as its seed."""
        parts = ids.chunk(work.parts)
        with torch.no_grad():
            text = torch.cat([text_tower(part, True) for part in parts])
        backward(text.requires_grad_())
        for part, gradient in zip(parts, text.grad.chunk(work.parts), strict=True):
            text_tower(part, True).backward(gradient)
        update()

    return whole if work.parts == 1 else cached


def _scratch(job: Job) -> Step:
    from open_clip.loss import ClipLoss
    from open_clip.model import CLIP, CLIPTextCfg, CLIPVisionCfg

    work = job.work
    image = CLIPVisionCfg(layers=work.depth, width=WIDTHS[work.image], patch_size=work.patch, image_size=work.pixels)
    sizes = {"width": work.width, "heads": work.width // 64, "layers": work.depth}
    text = CLIPTextCfg(context_length=work.tokens, vocab_size=work.vocabulary, **sizes)
    model, contrast = CLIP(work.width, image, text, quick_gelu=True), ClipLoss(cache_labels=True)
    update, pixels, ids = _optimizer(model), _pixels(job), torch.randint(work.vocabulary, (work.batch, work.tokens))

    def forward() -> Tensor:
        return contrast(model.encode_image(pixels, True), model.encode_text(ids, True), model.logit_scale.exp())

    loss = _ready(job, forward)

    def step(_: int) -> None:
        loss().backward()
        update()

    return step


def _files(job: Job) -> Step:
    from transformers import AutoImageProcessor, AutoModel

    work, images = job.work, captions.real(job).images
    square = {"height": work.pixels, "width": work.pixels}
    processor = AutoImageProcessor.from_pretrained(DINO, size=square, do_center_crop=False)
    with torch.device("cpu"):  # loading straight onto a GPU would need Accelerate
        model = AutoModel.from_pretrained(DINO, attn_implementation="sdpa")
    model.to(torch.get_default_device()).eval()
    tower, size = _ready(job, lambda pixels: model(pixels).pooler_output), 32 if job.backend == "cpu" else 256

    @torch.inference_mode()
    def step(_: int) -> None:
        for first in range(0, work.batch, size):
            opened = [Image.open(images.open(i % len(images))) for i in range(first, min(first + size, work.batch))]
            tower(processor(opened, return_tensors="pt")["pixel_values"].to(model.device)).cpu()

    return step


def _embed(job: Job) -> Step:
    tower, pixels = _ready(job, _clip(job).eval().encode_image), _pixels(job)
    return torch.no_grad()(lambda _: tower(pixels))


def _loss(job: Job) -> Step:
    from open_clip.loss import ClipLoss

    loss, shape = _ready(job, ClipLoss(cache_labels=True)), (job.work.batch, job.work.width)
    image, text = (functional.normalize(torch.randn(shape)).to(_dtype(job)) for _ in range(2))
    inputs = [x.requires_grad_() for x in (image, text, torch.tensor(10.0))]
    return lambda _: torch.autograd.grad(loss(*inputs), inputs)


def _small(job: Job) -> Step:
    from transformers import AutoTokenizer, BertConfig, BertModel

    work, plan, tokenizer = job.work, captions.plan(job), AutoTokenizer.from_pretrained(MINILM)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig.from_pretrained(MINILM, num_hidden_layers=work.depth, attn_implementation="sdpa", **no_dropout)
    bert, head = BertModel(config, add_pooling_layer=False), nn.Linear(work.width, work.width, bias=False)
    log_scale = nn.Parameter(torch.tensor(math.log(10)))
    update = _optimizer(nn.ModuleList([bert, head, nn.ParameterList([log_scale])]))
    images, labels = torch.randn(work.batch, work.width), torch.arange(work.batch)

    def batch(call: int) -> tuple[Tensor, Tensor]:
        texts = plan.pairs.captions.take(plan.sampler(call).pair).to_pylist()
        tokens = tokenizer(texts, padding="longest", truncation=True, max_length=work.tokens)
        return torch.tensor(tokens["input_ids"]), torch.tensor(tokens["attention_mask"])

    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        states = bert(input_ids=ids, attention_mask=mask).last_hidden_state
        text = head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        logits = log_scale.exp() * functional.normalize(images) @ functional.normalize(text).T
        return (functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)) / 2

    fed, loss = [batch(call) for call in range(job.calls)], _ready(job, forward)

    def step(call: int) -> None:
        loss(*fed[call]).backward()
        update()

    return step


def _clip(job: Job) -> nn.Module:
    """open_clip's towers, set to match our `vit` and `plain` families."""
    from open_clip.model import CLIP, CLIPTextCfg, CLIPVisionCfg

    work, gelu = job.work, {"approximate": "tanh"}
    image = CLIPVisionCfg(
        layers=work.depth if work.kind != "stored" else 1,  # beside stored embeddings it never runs
        width=WIDTHS[work.image],
        patch_size=work.patch,
        image_size=work.pixels,
        no_ln_pre=True,
        final_ln_after_pool=True,
        act_kwargs=gelu,
    )
    text = CLIPTextCfg(
        context_length=work.tokens,
        vocab_size=work.vocabulary,
        width=work.width,
        heads=work.width // 64,
        layers=work.depth,
        no_causal_mask=True,
        pool_type="last",
        act_kwargs=gelu,
    )
    model = CLIP(work.width, image, text, init_logit_scale=math.log(10))
    model.visual.proj = None  # LiT has no image head
    return model


def _optimizer(model: nn.Module) -> Callable[[], None]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=1e-5, weight_decay=0.05, fused=True)

    def update() -> None:
        nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        adamw.step()
        adamw.zero_grad()

    return update


def _ready(job: Job, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled if the job says so, and in bfloat16 on a GPU. Backward passes must stay outside autocast."""
    function = torch.compile(forward) if job.side == "compiled" else forward
    if job.backend == "cpu":
        return function

    def in_bfloat16(*inputs: Any) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return function(*inputs)

    return in_bfloat16


def _pixels(job: Job) -> Tensor:
    """Already normalised, which our side does within its step."""
    return torch.randn(job.work.batch, 3, job.work.pixels, job.work.pixels, dtype=_dtype(job))


def _dtype(job: Job) -> torch.dtype:
    return torch.float32 if job.backend == "cpu" else torch.bfloat16
