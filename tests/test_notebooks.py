import json
import os
import re
import shlex
import subprocess
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests import toys

NOTEBOOKS = toys.ROOT / "notebooks"


def execute(name, folder, monkeypatch, **parameters):
    """Runs every cell in a kernel of its own, with `parameters` set after the form. Returns what the cells showed."""
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOKS / name, 4)
    (form,) = [place for place, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ())]
    assert all(f"{name} = " in notebook.cells[form].source for name in parameters)
    lines = ["import sys; sys.modules['tensorflow'] = None", *(f"{name} = {x!r}" for name, x in parameters.items())]
    notebook.cells.insert(form + 1, nbformat.v4.new_code_cell("\n".join(lines)))
    monkeypatch.setenv("PYTHONPATH", str(toys.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    nbclient.execute(notebook, cwd=str(folder), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [kind for output in outputs for kind in output.get("data", ())]


@pytest.mark.parametrize("name", ["evaluate.ipynb", "train.ipynb"])
def test_no_output_is_committed(name):
    cells = json.loads((NOTEBOOKS / name).read_text())["cells"]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def install_cell(name):
    cells = json.loads((NOTEBOOKS / name).read_text())["cells"]
    (cell,) = [cell for cell in cells if "install" in cell["metadata"].get("tags", ())]
    return "".join(cell["source"])


def test_both_notebooks_install_alike():
    assert install_cell("train.ipynb") == install_cell("evaluate.ipynb")


def write_wheel(folder, name, version, *headers):
    name = name.replace("-", "_")
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers]
    files = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true", "top_level.txt": name}
    files = {f"{name}-{version}.dist-info/{file}": text for file, text in (files | {"RECORD": ""}).items()}
    files[f"{name}.py"] = ""
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{file},,\n" for file in files)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Empty stand-ins that depend on each other as the real ones do, and a pip to install them with."""
    folder = tmp_path_factory.mktemp("wheels")
    plugins = {"cuda12": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin", "tpu": "libtpu"}
    for version in ("0.7.2", "0.10.1", "0.10.2", "0.12.1"):
        extras = [f"Provides-Extra: {extra}" for extra in plugins]
        extras += [f"Requires-Dist: {name}=={version}; extra == '{extra}'" for extra, name in plugins.items()]
        write_wheel(folder, "jax", version, *extras)
        for name in plugins.values():
            write_wheel(folder, name, version)
    needs = tomllib.loads((toys.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    write_wheel(folder, "lit_jax", "1", *(f"Requires-Dist: {need}" for need in needs if need.startswith("jax>")))
    write_wheel(folder, "matplotlib", "1")
    venv.create(folder / "pip", with_pip=True)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("plugin", "before", "after", "loaded"),
    [
        ("jax_cuda12_plugin", "0.7.2", "0.12.1", False),
        ("jax_cuda12_plugin", "0.10.1", "0.10.1", True),
        ("jax_cuda13_plugin", "0.10.2", "0.12.1", False),
        ("libtpu", "0.7.2", "0.12.1", True),
    ],
)
def test_installing_keeps_jax_and_its_plugin_or_replaces_both(wheels, tmp_path, plugin, before, after, loaded):
    venv.create(tmp_path)
    (site,), (pip,) = (folder.glob("lib/*/site-packages") for folder in (tmp_path, wheels / "pip"))
    for name in ("jax", plugin):
        zipfile.ZipFile(wheels / f"{name}-{before}-py3-none-any.whl").extractall(site)
    cell = f"REPOSITORY = {str(wheels / 'lit_jax-1-py3-none-any.whl')!r}\n" + install_cell("train.ipynb")
    offline = {
        "PYTHONPATH": str(pip),
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PIP_CONFIG_FILE": os.devnull,
    }
    command = [tmp_path / "bin/python", "-c", "import jax\n" * loaded + cell]
    done = subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True)

    found = {each.name: each.version for each in metadata.distributions(path=[str(site)])}
    assert found == {"jax": after, plugin: after, "lit_jax": "1", "matplotlib": "1"}, done.stderr
    stale = loaded and before != after
    assert (done.returncode, "holds the old jax. Choose Runtime > Restart" in done.stderr) == (stale, stale)


@pytest.mark.slow
@pytest.mark.skipif("COLAB_BACKEND_INFO" not in os.environ, reason="set it to a clone of googlecolab/backend-info")
def test_installing_over_the_packages_of_colabs_gpu_runtime(toy, tmp_path):
    """With Colab's Python, JAX's CUDA plugin, and its versions of all that these tests' own environment has too."""
    published, python = Path(os.environ["COLAB_BACKEND_INFO"]), tmp_path / "colab/bin/python"
    version = re.search(r"Python (3\.\d+)", (published / "os-info-gpu.txt").read_text())[1]
    pins = re.findall(r"(?m)^([\w.-]+)==([^+\s]+)$", (published / "pip-freeze.gpu.txt").read_text())
    here = {each.name.lower().replace("_", "-") for each in metadata.distributions()} - {"triton"}
    pins = [pin for pin in pins if pin[0].lower().replace("_", "-") in here or re.match("jax|nvidia-.*-cu12", pin[0])]
    subprocess.run(["uv", "venv", "--seed", f"--python={version}", tmp_path / "colab"], check=True)
    subprocess.run(["uv", "pip", "install", "--no-deps", f"--python={python}", *map("==".join, pins)], check=True)
    subprocess.run(["git", "clone", toys.ROOT, tmp_path / "clone"], check=True)  # pip builds within the folder

    def run(*arguments):
        settings = os.environ | {"PYTHONPATH": "", "PIP_COMPILE": "false"}
        done = subprocess.run([python, *arguments], env=settings, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("-c", "REPOSITORY = 'clone'\n" + install_cell("train.ipynb"))
    found = dict(re.findall(r"(?m)^(jax(?:lib|.cuda\S+)?)==(.+)", run("-m", "pip", "freeze")))
    assert len(found) == 4 and len(set(found.values())) == 1 and "cuda13" not in str(found), found
    run("-c", "import jax, tensorflow_text, tensorflow_datasets, matplotlib.pyplot")
    run("-m", "lit_jax.main", *toy.flags("run"))
    assert (tmp_path / "run/results.json").exists()


@pytest.mark.heavy
def test_the_evaluation_notebook(toy, tmp_path, monkeypatch):
    classes = str(toy.folder / "classes")
    given = {"MODEL": str(toy.model), "GALLERY": classes, "TASKS": "", "CLASSES": classes, "PAIRS": str(toy.table)}
    shown = execute("evaluate.ipynb", tmp_path, monkeypatch, **given, QUERIES="red cat")
    assert (shown.count("image/png"), shown.count("text/html")) == (4, 1)
    (workdir,) = (tmp_path / "evaluations").iterdir()
    assert {"zero_shot_top1", "text_to_image_r1"} <= json.loads((workdir / "results.json").read_text())["scores"].keys()
    (archive,) = workdir.glob("*.tar")
    with tarfile.open(archive) as exported:
        assert sum(name.endswith(".onnx") for name in exported.getnames()) == 2


@pytest.mark.heavy
def test_the_training_notebook(toy, tmp_path, monkeypatch):
    flags = shlex.join(f"--config.{side}.init={toy.model}" for side in ("image", "text"))
    given = {"TRAIN": str(toy.table), "RECIPE": str(toy.recipe), "STEPS": 3, "BATCH_SIZE": 16, "FLAGS": flags}
    shown = execute("train.ipynb", tmp_path, monkeypatch, **given, QUERIES="red cat")
    assert (shown.count("image/png"), shown.count("text/html")) == (2, 1)
    results = json.loads((tmp_path / "runs/mine/results.json").read_text())
    assert results["step"] == 3 and "text_to_image_r1" in results["scores"]
    assert (tmp_path / "runs/mine/model.zip").exists()
