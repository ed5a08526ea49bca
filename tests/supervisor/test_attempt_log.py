from macml.runner.supervisor import attempt_log
from macml.runner.supervisor.attempt_log import AttemptLog


def test_a_million_harmless_lines_fold_into_one(tmp_path):
    log = AttemptLog(tmp_path / "log")
    for second in range(1000):
        line = f"12:00:{second} I registry.cc:117] Plugin optimizer for device_type GPU is enabled.\n"
        assert log.add_native(line.encode() * 1000) is None
    log.add_native(b"the real cause")
    log.close()
    first, cause_and_fold = (tmp_path / "log").read_text().splitlines()[:2]
    assert "Plugin optimizer" in first
    assert cause_and_fold == "the real cause"
    assert "[999,999 more like this]" in (tmp_path / "log").read_text()


def test_an_alarm_is_seen_across_a_torn_read(tmp_path):
    log = AttemptLog(tmp_path / "log")
    assert log.add_native(b"Error: command buffer exi") is None
    assert (
        log.add_native(b"ted with error status.\n").evidence
        == "Error: command buffer exited with error status."
    )
    log.close()


def test_a_log_stays_bounded_and_keeps_its_last_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(attempt_log, "MOST_BYTES", 1000)
    log = AttemptLog(tmp_path / "log")
    for number in range(20_000):
        log.add_native(str(number).translate(str.maketrans("0123456789", "abcdefghij")).encode() + b"\n")
    log.add_native(b"last words\n")
    log.close()
    text = (tmp_path / "log").read_text()
    assert len(text) < 4000
    assert "last words" in text
