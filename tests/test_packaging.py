"""The declared dependencies and the contents of the wheel."""

import configparser
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

REPOSITORY_ROOT = Path(__file__).parents[1]
PACKAGES = ("experiments", "lightning_modules", "datamodules", "partwise", "boosting")


def read_version_specifiers():
    """Return the version specifier of each required package, by name."""
    setup_config = configparser.ConfigParser()
    setup_config.read(REPOSITORY_ROOT / "setup.cfg")
    lines = setup_config["options"]["install_requires"].strip().splitlines()
    return {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}


def test_requirements_exclude_versions_that_crash_or_send_telemetry():
    specifiers = read_version_specifiers()

    assert "5.0" not in specifiers["jsonargparse"]
    assert str(specifiers["albumentations"]) == "==2.0.8"
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("albumentationsx")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has NCCL")
def test_environment_has_at_most_one_nccl():
    """A second one, from xgboost, would overwrite torch's."""
    package_names = {distribution.name for distribution in metadata.distributions()}

    assert len({name for name in package_names if name.startswith("nvidia-nccl")}) <= 1


def test_conda_environment_takes_only_python_and_pip_from_conda():
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    environment = yaml.safe_load((REPOSITORY_ROOT / "environment.yml").read_text())
    *conda_packages, pip_section = environment["dependencies"]

    assert conda_packages == [f"python={python_version}", "pip"]
    assert list(pip_section) == ["pip"]


def test_wheel_contains_every_package_file_and_the_license(tmp_path):
    for package in PACKAGES:
        shutil.copytree(
            REPOSITORY_ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
    expected = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    for file_name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / file_name, tmp_path)

    offline_flags = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    build_command = [sys.executable, "-m", "pip", "wheel", *offline_flags, "."]
    subprocess.run(build_command, cwd=tmp_path, check=True, capture_output=True)

    [wheel_path] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        member_names = wheel.namelist()
    assert {name for name in member_names if ".dist-info" not in name} == expected
    assert any(name.endswith("LICENSE") for name in member_names)
