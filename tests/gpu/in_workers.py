"""Imported by the server that starts workers, so that every worker has the stand-in."""

from tests.gpu import stand_in

stand_in.patch_tensorflow()
