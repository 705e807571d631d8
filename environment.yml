# conda-forge's TensorFlow lags behind, so only Python comes from there. Versions are in pyproject.toml.
name: tf-workbench
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --editable .
