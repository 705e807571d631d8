"""A package, so that its tests share one Chromium and one JupyterLab, which end with the last."""
