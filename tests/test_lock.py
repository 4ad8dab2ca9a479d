"""The committed uv.lock installs anywhere, and the same things each time."""

import re
import subprocess
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.toys import ROOT

INDEX = re.compile(rb"(?:index[-_]url|find[-_]links|default[-_]index)\W+\w+://|\w+://[^\s\"']+/simple\b", re.IGNORECASE)


def test_the_lock_has_every_package_from_pypi_with_hashes():
    packages = [x for x in tomllib.loads((ROOT / "uv.lock").read_text())["package"] if x["name"] != "lit-jax"]
    assert {package["source"].get("registry") for package in packages} == {"https://pypi.org/simple"}
    archives = [x for package in packages for x in [package.get("sdist"), *package.get("wheels", ())] if x]
    assert {urlsplit(archive["url"]).netloc for archive in archives} == {"files.pythonhosted.org"}
    assert all(archive["hash"].startswith("sha256:") for archive in archives)


def test_no_tracked_file_names_a_package_mirror():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a clone")
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    assert "uv.lock" in names
    paths = [ROOT / name for name in names if (ROOT / name).is_file()]
    assert [x for x in paths if INDEX.search(x.read_bytes().replace(b"https://pypi.org/simple", b""))] == []


@pytest.mark.parametrize("line", ["--extra-index-url {}/pypi", 'url = "{}/pypi/simple/"', "PIP_FIND_LINKS={}"])
def test_a_mirror_would_be_found(line):
    assert INDEX.search(line.format("https://mirror.example").encode())
