# conda-forge's TensorFlow lags behind, so only Python comes from there. The tested versions are in stacks/.
name: tf-workbench
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint stacks/newest.txt
      - --editable .
