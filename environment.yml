# From the repository's root: conda env create -f environment.yml
# Only Python comes from conda, whose solver would pick a very old wandb. setup.cfg lists the rest.
name: partwise
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - -e .[dev]
