import sysconfig
import tarfile
import zipfile

import pytest
import yaml
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from full_disk import limit_file_size
from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.cli import main


def read_recipes(directory):
    return {
        file.relative_to(directory): file.read_bytes()
        for pattern in ("conf/**/*.yaml", "egs/README.md")
        for file in directory.glob(pattern)
    }


def test_preset_files_match_the_presets(root):
    files = {file.stem: yaml.safe_load(file.read_text()) for file in root.glob("conf/presets/*")}
    assert {name: SparseOptions(**file["encoder_conf"]) for name, file in files.items()} == PRESETS


def test_wheel_built_from_sdist_has_the_hook_and_the_recipes(root, python, tmp_path):
    (sdist,) = SdistBuilder(str(root)).build(directory=str(tmp_path))
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    (wheel,) = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")

    code = """import pathlib, site, sys
site.addsitedir("site")
sys.path.append(sys.argv[1])  # the dependencies, without their .pth files
print(type(sys.meta_path[0]).__name__)
from prob_sparse_conformer.cli.recipes import copy_recipes
copy_recipes(pathlib.Path("copy"))
"""
    dependencies = sysconfig.get_path("purelib")
    assert python("-S", "-c", code, dependencies, cwd=tmp_path, PYTHONPATH="") == "Finder"
    assert read_recipes(tmp_path / "copy") == read_recipes(root)


def test_recipes_command_is_idempotent(root, tmp_path):
    assert main(["recipes", str(tmp_path / "new/directory")]) == 0
    assert main(["recipes", str(tmp_path / "new/directory")]) == 0
    assert read_recipes(tmp_path / "new/directory") == read_recipes(root) != {}


def test_recipes_command_resumes_after_a_full_disk(root, tmp_path, capsys):
    with limit_file_size(100):
        assert main(["recipes", str(tmp_path)]) == 1
    assert "File too large" in capsys.readouterr().err
    (tmp_path / "conf/presets").mkdir(parents=True, exist_ok=True)
    (tmp_path / "conf/presets/paper.yaml").touch()
    assert main(["recipes", str(tmp_path)]) == 0
    assert read_recipes(tmp_path) == read_recipes(root)


@pytest.mark.parametrize("name", ["conf/presets/paper.yaml", "conf"])
def test_recipes_command_overwrites_no_edit(name, tmp_path, capsys):
    edited = tmp_path / name
    edited.parent.mkdir(parents=True, exist_ok=True)
    edited.write_text("edited")
    assert main(["recipes", str(tmp_path)]) == 1
    assert str(edited) in capsys.readouterr().err
    assert edited.read_text() == "edited"
