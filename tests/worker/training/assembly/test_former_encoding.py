from macml.runner.worker.training.assembly.former_encoding import with_former_encoding


def test_a_format_1_run_keeps_the_encoding_that_it_guessed(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "attempt-1.log").write_text(
        "a b.csv is not UTF-8, so it is read as mac_roman. Set data.encoding if that is wrong.\n"
    )
    old = {"_target_": "macml.runner.data.table.load", "encoding": None}
    assert with_former_encoding({"data": old}, tmp_path)["data"]["encoding"] == "mac_roman"
    assert with_former_encoding({"data": old | {"format": 2}}, tmp_path)["data"]["encoding"] is None


def test_format_2_keeps_the_encoding_that_it_told_of(tmp_path):
    (tmp_path / "events.jsonl").write_text(
        '{"text": "Reading text that is not UTF-8 as cp1252, which Excel on Windows"}'
    )
    data = {"_target_": "macml.runner.data.table.load", "path": __file__, "encoding": None}
    found = [
        with_former_encoding({"data": data | {"format": n}}, tmp_path)["data"]["encoding"] for n in (2, 3)
    ]
    assert found == ["cp1252", None]
