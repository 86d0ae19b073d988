"""Result files, as they are written, saved again by a spreadsheet, and compared."""

import pytest
from fake_clock import timings

from tilegrad.bench import cli, results

# The header of the first release, and a row.
FIRST_RELEASE = (
    "family,case,dtype,layout,phase,interface,held_out,bytes,copy_device_us,"
    + "".join(
        f"{variant}_{measure},"
        for measure in ("device_us", "wall_us", "gb_s", "peak_mb", "spread")
        for variant in ("kernels", "auto", "eager", "compile")
    )
    + "error,gpu,tilegrad,torch,triton,cudnn,numpy,python\r\n"
    + "divide,4x4,bfloat16,nchw,step,function,True,1e+06,1,"
    + "".join(f"{number}," for number in range(1, 21))
    + ",A,0.1.0,2.11,3.6,9,2,3.12\r\n"
)


def test_a_file_of_the_first_release_opens_whole(tmp_path):
    (tmp_path / "old.csv").write_text(FIRST_RELEASE)
    [row] = results.read(tmp_path / "old.csv")
    assert (len(row), row["compile_spread"], row["auto_device_us"], row["held_out"]) == (36, 20, 2, True)


def compared(before, after, capsys):
    return cli.main(["compare", str(before), str(after)]), capsys.readouterr().out


def test_compare_marks_regressions_beyond_the_noise_and_fails(tmp_path, capsys):
    before, after = timings(tmp_path / "a.csv", 10.0, 10.0, 10.0), timings(tmp_path / "b.csv", 10.3, 12.0)
    status, out = compared(before, after, capsys)
    assert [line.split()[1] for line in out.splitlines() if "REGRESSION" in line] == ["case1"]
    assert status == 1 and "Only before: x case2" in out and "different cards" not in out
    assert compared(after, before, capsys)[0] == 0


def test_a_case_that_became_wrong_is_a_regression(tmp_path, capsys):
    before, after = timings(tmp_path / "a.csv", 10.0, 10.0), timings(tmp_path / "b.csv", "WrongResult: off by 3", 10.0)
    status, out = compared(before, after, capsys)
    assert status == 1 and "REGRESSION (WrongResult: off by 3)" in out
    assert "mended" in compared(after, before, capsys)[1]


def test_compare_sees_another_card_in_any_row(tmp_path, capsys):
    before, after = timings(tmp_path / "a.csv", 10.0, 10.0), timings(tmp_path / "b.csv", 10.0, 10.0)
    after.write_text(",B,".join(after.read_text().rsplit(",A,", 1)))
    assert "different cards: A and B" in compared(before, after, capsys)[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(text.partition("\n")[0], text.partition("\n")[0].upper() + "\n") + ",,,\n",
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", ";").replace("12.5", "12,5"),
        lambda text: text.replace(",", "\t"),
    ],
    ids=["capitals and empty rows", "semicolons", "decimal commas", "tabs"],
)
def test_a_file_that_a_spreadsheet_saved_reads_like_a_clean_one(change, tmp_path):
    path = timings(tmp_path / "a.csv", 12.5)
    clean = results.read(path)
    path.write_text(change(path.read_text()), encoding="utf-8-sig", newline="\r\n")
    assert results.read(path) == clean and clean[0]["auto_device_us"] == 12.5


@pytest.mark.parametrize("name", ["=1+1", "-net", "'=net", "'net"])
def test_text_that_looks_like_a_formula_stays_text_and_comes_back(name, tmp_path):
    path = timings(tmp_path / "a.csv", 10.0, gpu=name)
    assert ",=" not in path.read_text() and ",-" not in path.read_text() and results.read(path)[0]["gpu"] == name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(",", "|").encode(), "must start with the header"),
        (lambda text: text.replace("10.5", '"10,5"').encode(), "line 2: auto_device_us must be a number"),
        (lambda text: text.replace(",", ";").replace("10.5", "1,234").encode(), "decimals or thousands"),
        (
            lambda text: text.replace(",", ";").replace("10.5", "10,5").replace(";40;", ";1.040;").encode(),
            "such as 12,5",
        ),
        (lambda text: text.encode("utf-16"), "cannot be read as CSV in UTF-8"),
        (lambda text: text[:-9].encode(), "line 2 has"),
        (lambda text: (text + "Total" + "," * (len(results.TIMED_COLUMNS) - 1)).encode(), "line 3 is not the row"),
        (lambda text: (text + text.splitlines()[1]).encode(), "case0 x x step x twice"),
        (lambda text: text.splitlines()[0].encode(), "holds no timings"),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_message_that_names_the_cause(change, message, tmp_path, capsys):
    path = timings(tmp_path / "a.csv", 10.5)
    path.write_bytes(change(path.read_text()))
    with pytest.raises(SystemExit):
        cli.main(["compare", str(path), str(path)])
    assert message in capsys.readouterr().err
