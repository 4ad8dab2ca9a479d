"""What to tell a user whose weights are only a pickle. We never open one, since a pickle can run code."""

import shlex
from pathlib import Path

from input_pipeline.errors import InputError

_PATTERN = "*pytorch_model*.bin"  # Transformers', timm's and open_clip's, also in shards and modules' folders
# It writes safetensors beside each pickle that has none. The copies part tied weights, which safetensors refuses.
CONVERT = (
    'python -c "import sys, pathlib, torch, safetensors.torch as st; '
    "[st.save_file({k.removeprefix('module.'): v.contiguous().clone() "
    "for k, v in w.get('state_dict', w).items()}, new) "
    f"for old in pathlib.Path(sys.argv[1]).rglob('{_PATTERN}') "
    "for new in [old.with_name(old.stem.replace('pytorch_', '') + '.safetensors')] if not new.exists() "
    "for w in [torch.load(old, 'cpu', weights_only=True)]]\""
)


def missing(folder: Path, file: str) -> InputError:
    """Returns the error for a folder that lacks the safetensors `file`."""
    problem = f"{folder} has no {file}. Pickled weights (.bin, .pt) are never opened."
    if any(folder.glob(_PATTERN)):
        return InputError(f"{problem} Convert them, with PyTorch 2.6 or later:\n{CONVERT} {shlex.quote(str(folder))}")
    pickle = file.replace("model.safetensors", "pytorch_model.bin")
    return InputError(
        f"{problem} If yours are, bring the model into a FOLDER (from the hub: hf download ID --local-dir FOLDER), "
        f"with the weights named {pickle}. Then convert them, with PyTorch 2.6 or later:\n{CONVERT} FOLDER"
    )
