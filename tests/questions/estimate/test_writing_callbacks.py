def test_keras_writing_callbacks_and_a_subclass_with_paths_of_its_own(take, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bench = take("""
        own = keras.callbacks
        class Exporting(own.ModelCheckpoint):
            def __init__(self):
                super().__init__("out/sub.keras")
                self.notes_path, self._export_dir = "out/notes.txt", "out"
            def on_epoch_end(self, epoch, logs=None):
                super().on_epoch_end(epoch, logs)
                for path in (self.notes_path, f"{self._export_dir}/exported"):
                    open(path, "w").close()
        os.makedirs("out")
        callbacks = [
            own.ModelCheckpoint("out/{epoch}/m.keras"),
            own.CSVLogger("out/log.csv"),
            Exporting(),
            own.TensorBoard("out/tb", histogram_freq=1),
            own.BackupAndRestore("out/backup"),
        ]
        small().fit(x, y, epochs=2, verbose=0, validation_split=0.25, callbacks=callbacks)
    """)
    estimate = bench.estimate(callbacks=True)
    assert estimate.status == "ok", estimate.message
    assert "Exporting" in str(estimate)
    assert not (tmp_path / "out").exists()
