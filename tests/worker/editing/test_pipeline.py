"""The text of a pipeline whose stages were changed, moved, added or removed."""

import pytest

from tests.worker.editing.texts import SCRIPT, program_of, sites_of
from workbench.capture.stages import AUTOTUNE, Stage, linked
from workbench.worker.editing.pipeline import PipelineEdits, can_move

pytestmark = pytest.mark.quick


def stages_in(text, **arguments):
    """Return a stage for each keyword, made by the call of that name."""
    return [
        Stage(kind, print, values, site=sites_of(kind, {SCRIPT: text})[0])
        for kind, values in {"load": {}, **arguments}.items()
    ]


def patch_of(text, rewrite, **arguments):
    """`rewrite` gets the stages after the first, and returns the new ones."""
    first, *others = stages_in(text, **arguments)
    program = program_of(text)
    PipelineEdits(program, linked([first, *others]), linked([first, *rewrite(*others)])).edit()
    return program.text()


def cache_before_shuffle(shuffle, mapping):
    return [mapping, Stage("cache", print, {}), shuffle]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("d = load().shuffle(256).map(f)", "d = load().map(f).cache().shuffle(256)"),
        ("d = load().shuffle(9, seed=7).map(f)", "d = load().map(f).cache().shuffle(9, seed=7)"),
        ("d = load().shuffle(N, seed=7).map(f)", "d = load().map(f).cache().shuffle(N, seed=7)"),
        (
            "d = load()\nd = d.shuffle(N)\nd = d.map(f)",
            "d = load()\nd = d.map(f).cache().shuffle(N)",
        ),
        (
            "d = load()\nif mix:\n  d = d.shuffle(9)\nd = d.map(f)",
            "d = load()\nd = d.map(f).cache()"
            ".apply(lambda dataset: dataset.shuffle(9) if mix else dataset)",
        ),
        # The name means another number at the new place. TensorFlow has chosen the seed.
        (
            "d = load().shuffle(N)\nN = 1\nd = d.map(f)",
            "d = load()\nN = 1\nd = d.map(f).cache().shuffle(256)",
        ),
        (
            "d = load().shuffle(N, seed=N)\nN = 1\nd = d.map(f)",
            "d = load()\nN = 1\nd = d.map(f).cache().shuffle(256, seed=7)",
        ),
    ],
)
def test_a_moved_shuffle_keeps_its_text_its_condition_and_only_the_users_seed(old, new):
    shuffle = {"buffer_size": 256, "seed": 7}
    patch = patch_of(f"{old}\nm.fit(d)", cache_before_shuffle, shuffle=shuffle, map={})
    assert patch.sources[SCRIPT] == f"{new}\nm.fit(d)"
    assert not patch.needs_a_hand


def test_arguments_change_and_a_stage_is_added():
    def rewrite(mapping, batch):
        prefetch = Stage("prefetch", print, {"buffer_size": AUTOTUNE})
        return [mapping.changed(num_parallel_calls=2), batch.changed(batch_size=64), prefetch]

    text = "import tensorflow as tf\nm.fit(load().map(f).batch(16))"
    patch = patch_of(text, rewrite, map={}, batch={"batch_size": 16})
    assert patch.sources[SCRIPT].endswith(
        "load().map(f, num_parallel_calls=2).batch(64).prefetch(tf.data.AUTOTUNE))"
    )


def test_a_map_moves_behind_the_batch_with_its_new_arguments():
    def rewrite(mapping, batch):
        return [batch, mapping.changed(num_parallel_calls=2, deterministic=False)]

    patch = patch_of("m.fit(load().map(lambda a: a).batch(8))", rewrite, map={}, batch={})
    assert patch.sources[SCRIPT] == (
        "m.fit(load().batch(8).map(lambda a: a, num_parallel_calls=2, deterministic=False))"
    )


def test_a_stage_within_a_helper_is_left_to_the_user():
    text = "m.fit(load())"
    (source,) = stages_in(text)
    batch = Stage("batch", print, {"batch_size": 8}, site=source.site)
    cache = Stage("cache", print, {}, site=source.site)
    program = program_of(text)
    new = linked([source, batch.changed(batch_size=64)])
    PipelineEdits(program, linked([source, cache, batch]), new).edit()
    patch = program.text()
    assert patch.sources[SCRIPT] == "m.fit(load().rebatch(64))"
    assert "by hand: give the batch batch_size=64" in patch
    assert "by hand: remove the cache" in patch


@pytest.mark.parametrize(
    ("text", "movable"),
    [
        ("d = load().map(f).batch(8)", True),
        ("d = load().map(f)\nd = d.batch(8)", True),
        ("a = load().map(f)\nd = a.batch(8)", True),
        ("a = load().map(f)\nd = a.batch(8)\nshow(a)", False),
        ("d = load().map(f)\nshow(d)\nd = d.batch(8)", False),
        ("if go:\n  d = load().map(f)\nd = d.batch(8)", False),
    ],
)
def test_a_stage_can_move_only_if_no_other_code_reads_the_dataset(text, movable):
    text += "\nm.fit(d)"
    _, mapping, batch = linked(stages_in(text, map={}, batch={})).chain()
    assert can_move(program_of(text), mapping, batch) == movable
