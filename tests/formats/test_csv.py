"""CSV files as people, Windows, R and spreadsheets save them."""

import gzip
import os

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import gmexp
from gmexp import DataError
from gmexp.formats import read_data, write_data


def discrete(**states):
    graph = nx.DiGraph()
    graph.add_nodes_from((name, {"states": labels}) for name, labels in states.items())
    return gmexp.compile(graph, "discrete_dag")


def real(*names):
    return gmexp.compile(nx.empty_graph(names, nx.DiGraph), "gaussian_dag")


def plain(frame):
    return {name: [None if pd.isna(x) else x for x in column] for name, column in frame.items()}


@pytest.fixture
def read(tmp_path):
    def read(content, model=None, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(path, model=model, **options)

    return read


WEATHER = discrete(**{"rain": ["no", "yes"], "wind speed": ["calm", "très fort"]})
CLEAN = "rain,wind speed\nyes,calm\nno,\nno,très fort\n"
LAYOUTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "title": "Notes on rain\n\n" + CLEAN,
    "padded title": '"Rain, by day",\n,\n' + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\nno", "\n\n,\nno") + ",\n\n",
    "margins": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "trailing separator": "rain,wind speed\nyes,calm,\nno,,\nno,très fort,\n",
    "write.csv": '"","rain","wind speed"\n"1","yes","calm"\n"2","no",""\n"3","no","très fort"\n',
    "write.table": '"rain" "wind speed"\n"1" "yes" "calm"\n"2" "no" ""\n"3" "no" "très fort"\n',
    "bare row names": "rain,wind speed\n1,yes,calm\n2,no,\n3,no,très fort\n",
}
SPELLINGS = {
    "capitals": CLEAN.upper(),
    "spaces": " Rain , wind  speed\n yes , calm\nno, \nno,très\u00a0fort \n",
    "R's names": CLEAN.replace("wind speed", "wind.speed").replace("no,\n", "no,NA\n"),
    "decomposed accent": CLEAN.replace("è", "e\u0300"),
    "a title that is a name": "rain\n" + CLEAN,
}


@pytest.mark.parametrize("form", [*LAYOUTS, *SPELLINGS])
def test_an_untidy_file_reads_as_the_clean_one(read, form):
    found = read((LAYOUTS | SPELLINGS)[form], WEATHER)
    assert plain(found) == {"rain": ["yes", "no", "no"], "wind speed": ["calm", None, "très fort"]}
    pd.testing.assert_frame_equal(found, read(CLEAN, WEATHER))


@pytest.mark.parametrize("form", LAYOUTS)
def test_a_layout_is_found_without_a_model(read, form):
    expected = {"rain": ["yes", "no", "no"], "wind speed": ["calm", None, "très fort"]}
    assert plain(read(LAYOUTS[form])) == expected


def test_a_declared_state_stays_that_state(read):
    states = ["None", "NA", "TRUE", "01", "1", ">=7.5", "Asy/Patch", "?", "a", "A"]
    found = read("x,y\n" + "".join(f"{s},NA\n" for s in states), discrete(x=states, y=[0, 1]))
    assert plain(found) == {"x": states, "y": [None] * len(states)}


def test_states_keep_their_types(read):
    model = discrete(n=[3, 2], b=[False, True], f=[0.5, 1.5], code=["01", "02"], t=[(0, 1), (1, 0)])
    found = plain(read("n;b;f;code;t\n2.0;TRUE;0,5;2;(1, 0)\n;false;1.5;01;(0, 1)\n", model))
    expected = {"n": [2, None], "b": [True, False], "f": [0.5, 1.5], "code": ["02", "01"]}
    assert repr(found) == repr({**expected, "t": [(1, 0), (0, 1)]})


def test_integer_variables_and_other_columns(read):
    model = gmexp.compile(nx.path_graph(2), "discrete_mrf")
    found = read("1,0,note,size\n0,1,NA,2.5\n1,0,ok,\n", model)
    assert plain(found) == {1: [0, 1], 0: [1, 0], "note": ["NA", "ok"], "size": [2.5, None]}


def test_undeclared_states(read):
    found = read(
        "n,code,word\n10,01,None\nNA,1,mild\n9.0,2,\n", discrete(n=None, code=None, word=None)
    )
    assert plain(found) == {
        "n": [10, None, 9],
        "code": ["01", "1", "2"],
        "word": ["None", "mild", None],
    }


def test_missing_decides_between_a_gap_and_a_state(read):
    text, model = "x,y\nEU,1\nNA,-99\n", discrete(x=None, y=None)
    with pytest.raises(DataError, match="row 3, column 'x': 'NA' may be a gap.*--missing"):
        read(text, model)
    assert plain(read(text, model, missing="")) == {"x": ["EU", "NA"], "y": [1, -99]}
    assert plain(read(text, model, missing=["NA", -99])) == {"x": ["EU", None], "y": [1, None]}
    with pytest.warns(UserWarning, match="'NA' is read as a gap"):
        assert plain(read(text))["x"] == ["EU", None]


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("x;y\n1,5;2\n-2,25;3\n", [1.5, -2.25]),
        ('x,y\n"1,5",2\n"1,234",3\n', [1.5, 1.234]),
        ("x;y\n1.234;2,5\n987;3\n", [1234, 987]),
        ("x;y\n1.234,5;2\n1 234,5;3\n", [1234.5, 1234.5]),
        ('x,y\n"1,234",2.5\n12,3\n', [1234, 12]),
        ("x;y\n1,234;2\n5,678;3\n", [1.234, 5.678]),
        ("x,y\n1.234,2\n5,3\n", [1.234, 5]),
        ("x\ty\n\u22121,5E-3\t2\n#N/A\t3\n", [-0.0015, None]),
    ],
)
@pytest.mark.parametrize("model", [real("x", "y"), None])
def test_numbers(read, text, x, model):
    assert plain(read(text, model))["x"] == x


@pytest.mark.parametrize("model", [real("x"), None])
def test_one_column(read, model):
    assert plain(read('x\n1,5\n\n2,5\n""\n', model)) == {"x": [1.5, 2.5, None]}
    assert plain(read('"x"\n"1" 1.5\n"2" 2.5\n', model)) == {"x": [1.5, 2.5]}


def test_other_spellings_of_a_real_variable(read):
    found = read("x\n(0.5)\n2.5-\n\uff11\uff0e\uff15\n", real("x"))
    assert plain(found) == {"x": [-0.5, -2.5, 1.5]}


def test_decimal_decides_a_doubtful_mark(read):
    text = 'x,y\n"1,234",1\n5,2\n'
    with pytest.raises(DataError, match="row 2, column 'x'.*--decimal"):
        read(text, real("x", "y"))
    assert [read(text, decimal=mark)["x"][0] for mark in ".,"] == [1234, 1.234]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_not_guessed(read, encoding):
    with pytest.raises(DataError, match="--encoding"):
        read(CLEAN.encode(encoding), WEATHER)
    assert read(CLEAN.encode(encoding), WEATHER, encoding=encoding).equals(read(CLEAN, WEATHER))


def test_gzip_and_a_header_alone(read):
    assert read(gzip.compress(CLEAN.encode()), WEATHER, "a.csv.gz").equals(read(CLEAN, WEATHER))
    assert read("rain,wind speed\n", WEATHER).shape == (0, 2)


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("", None, "is empty"),
        ("a,b\n1,2\n", WEATHER, "no header names any of 'rain', 'wind speed'.*'a', 'b'"),
        ("title\n\n" + CLEAN + "\nmaybe,calm\n", WEATHER, "row 8, column 'rain': 'maybe' is not a"),
        (CLEAN + "no\n", WEATHER, "row 5: the header has 2 cells, and this row has 1"),
        (CLEAN + "no,calm,x\n", WEATHER, "row 5: .* has 3; put quotes"),
        (CLEAN + 'no,"calm\nno,calm\n', WEATHER, "row 5: a quote is left open"),
        ("rain,wind speed,rain\nno,calm,no\n", WEATHER, "two columns are named 'rain'"),
        ("x,y\nAB,1\n", discrete(x=["Ab", "ab"], y=[1]), "could be any of 'Ab', 'ab'"),
        ("x,y\n1,5,2\n2,5,3\n4,5,1\n", real("x", "y"), "row 2: .* has 3"),
        ("x,y\n1,2\n3,12%\n", real("x", "y"), "row 3, column 'y': '12%' is not a number"),
        ("x;y\n1,5;2\n2.5;3\n", real("x", "y"), "row 3, column 'x'.*decimal mark ','"),
        ("x,y\n1e999,2\n", real("x", "y"), "too large"),
    ],
)
def test_a_fault_names_its_place(read, text, model, message):
    with pytest.raises(DataError, match=f"a.csv.*{message}"):
        read(text, model)


def test_likely_slips_are_warned_of(read):
    with pytest.warns(UserWarning, match="no column 'wind speed'; is 'wind sped' meant"):
        read(CLEAN.replace("speed", "sped"), WEATHER)
    with pytest.warns(UserWarning, match="'Yes' and 'yes' are read as two states"):
        read("x\nyes\nYes\n", discrete(x=None))


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    states = [
        "=1+1",
        "+A1",
        "-",
        "@SUM(A1)",
        "'=x",
        "x",
        "=x",
        "\tx",
        " =y",
        "-1",
        'a,"b"\nc',
        "'q",
    ]
    frame = pd.DataFrame({"=name": states, "n": -1.5})
    write_data(frame, path := tmp_path / "a.csv")
    written = pd.read_csv(path, dtype=str)
    assert list(written) == ["'=name", "n"]
    assert [cell for cell in written["'=name"] if cell.lstrip()[0] in "=+-@"] == ["-1"]
    assert plain(read_data(path, model=discrete(**{"=name": states}))) == plain(frame)
    assert plain(read_data(path))["=name"][:7] == states[:7]


@pytest.mark.parametrize("seed", range(20))
def test_any_labels_and_floats_read_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    letters = list("aA1.,;\"'=- \té|")
    states = list(
        {"".join(rng.choice(letters, rng.integers(1, 5))) + "z" * (k % 2) for k in range(30)}
    )
    states = sorted(state for state in states if state.strip())
    numbers = rng.normal(size=len(states)) * 10.0 ** rng.integers(-30, 30, len(states))
    frame = pd.DataFrame({"x": states, "y": states[::-1], "real": numbers})
    write_data(frame, path := tmp_path / ("a.tsv" if seed % 2 else "a.csv.gz"))
    assert plain(read_data(path, model=discrete(x=states, y=states))) == plain(frame)


UNDECLARED = gmexp.compile(nx.DiGraph([("rain", "wet")]), "discrete_dag")


@pytest.mark.parametrize(
    "title",
    ["Variables:,rain,wet", "Study of sun, rain, wet", "# rain, wet", "rain,\n,", "Rain,,\nWet,,"],
)
def test_a_title_that_lists_variables_is_not_the_header(read, title):
    frame = read(f"{title}\nrain,wet\nno,a\nyes,b\n", UNDECLARED)
    assert plain(frame) == {"rain": ["no", "yes"], "wet": ["a", "b"]}


def test_a_title_as_wide_as_the_header_of_one_variable(read):
    assert plain(read("Rain,\nrain,day\nno,1\n", UNDECLARED)) == {"rain": ["no"], "day": [1]}


@pytest.mark.parametrize("title", ["My title, 2020", "Exported:,Monday,", "Of a, b, c, d"])
def test_a_title_of_several_cells_with_no_model(read, title):
    assert plain(read(f"{title}\na,b,c\n1,2,3\n4,5,6\n")) == {"a": [1, 4], "b": [2, 5], "c": [3, 6]}


def test_a_second_header_is_told_from_states_named_as_their_columns(read):
    with pytest.warns(UserWarning, match="row 3 repeats the header"):
        read("rain,wet\nno,a\nrain,wet\nyes,b\n", UNDECLARED)
    frame = read("rain,wet\nrain,wet\nsun,wet\nsun,dry\n", UNDECLARED)
    assert plain(frame) == {"rain": ["rain", "sun", "sun"], "wet": ["wet", "wet", "dry"]}


@pytest.mark.parametrize("header", ["X2nd.dose,Age..y.,a.b", "# 2nd dose,Age (y),a-b"])
def test_headings_as_r_and_numpy_write_them(read, header):
    frame = read(f"{header}\n1,2,3\n", real("2nd dose", "Age (y)", "a-b"))
    assert plain(frame) == {"2nd dose": [1], "Age (y)": [2], "a-b": [3]}


@pytest.mark.parametrize("text", ["x;day\n1,234;24.12\n", 'x,doses\n1.234,"1,2"\n'])
def test_a_column_that_the_model_lacks_does_not_make_thousands(read, text):
    with pytest.raises(DataError, match="row 2, column 'x'.*--decimal"):
        read(text, real("x"))


def test_points_between_semicolons_may_be_thousands(read):
    text = "x;y\n1.200;2\n15.000;3\n"
    with pytest.warns(UserWarning, match="row 2, column 'x'.*--decimal ,"):
        assert plain(read(text, real("x", "y")))["x"] == [1.2, 15]
    assert plain(read(text, real("x", "y"), decimal=","))["x"] == [1200, 15000]


def test_undeclared_states_that_are_numbers(read):
    assert list(map(str, read("rain,wet\n+1,a\n-1,a\n", UNDECLARED)["rain"])) == ["1", "-1"]
    with pytest.warns(UserWarning, match="'1.10' and '1.1' are read as one state"):
        read("rain,wet\n1.1,a\n1.10,a\n", UNDECLARED)


@pytest.mark.parametrize("label", ["a\r=1+1", "\ufeffz", "-0,5"])
def test_an_awkward_label_stays_one_cell(label, tmp_path):
    frame = pd.DataFrame({label: [label, "b"], "k": [0, 1]})
    write_data(frame, tmp_path / "a.csv")
    assert b"'" not in (tmp_path / "a.csv").read_bytes()
    model = discrete(**{label: [label, "b"], "k": [0, 1]})
    assert plain(read_data(tmp_path / "a.csv", model=model)) == plain(frame)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_or_a_descriptor_is_written_to_and_not_replaced(tmp_path):
    frame = pd.DataFrame({"a": [1]})
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_data(frame, tmp_path / "pipe")
        assert pipe.read() == b"a\n1\n"
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"before\n")
        write_data(frame, f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_bytes() == b"before\na\n1\n"


@pytest.mark.parametrize("code", [-999, -999.0, "-999", "-999.000", "-999,0"])
@pytest.mark.parametrize("model", [None, real("x"), discrete(x=None), discrete(x=[1, 2])])
def test_a_missing_code_in_any_spelling(read, code, model):
    cells = ["1", "-999", "-999.0", "-999,00", "-9.99E2", "\u2212999", "(999)", " -999. ", "2"]
    found = read("x;y\n" + "".join(f"{cell};a\n" for cell in cells), model, missing=code)
    assert plain(found)["x"] == [1, *[None] * 7, 2]


def test_a_missing_code_with_two_readings_goes_by_its_column(read):
    text = "x;y\n-9.999;-9.999\n1.5;1,5\n"
    assert plain(read(text, missing=-9999)) == {"x": [-9.999, 1.5], "y": [None, 1.5]}


def test_a_missing_word_in_any_case_unless_it_is_a_state(read):
    text = "x,y\nUnknown,UNKNOWN\nunknown,2\nb,3\n"
    assert plain(read(text, missing="unknown")) == {"x": [None, None, "b"], "y": [None, 2, 3]}
    found = read(text, discrete(x=["Unknown", "b"]), missing="unknown")
    assert plain(found)["x"] == ["Unknown", None, "b"]


def test_a_date_or_a_duration_finds_its_state(read):
    day, hours = pd.Timestamp("2020-01-02"), pd.Timedelta(hours=26)
    found = read('x,y\n2020-01-02,"1 day, 2:00:00"\n', discrete(x=[day], y=[hours]))
    assert plain(found) == {"x": [day], "y": [hours]}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "columns",
    [
        {"a": [None, 1, None, 2, None], "b": [None, "x", None, "y", None]},
        {"a": [None, None], "b": [None, None], "c": [None, None]},
        {"a": [None, 1.5, None]},
        {"a": ["x|y", "z|w", "u;v", "p|q"]},
        {"a": ["x"], "b|c": ["y"], "d": ["z|w"]},
        {"a": [-np.inf, 0.1, np.inf, None], "b": [1, 2, 3, 4]},
        {"a": pd.array([2**53 + 1, None], "Int64"), "b": [1, 2]},
    ],
)
def test_what_is_written_is_read_back(tmp_path, name, columns):
    write_data(frame := pd.DataFrame(columns), tmp_path / name)
    assert plain(read_data(tmp_path / name)) == plain(frame)
    peer = pd.read_csv(tmp_path / name, sep="\t" if name == "a.tsv" else ",")
    assert peer.isna().equals(frame.isna())


def test_an_empty_label_is_not_lost_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="the label '' of 'a' is written as a missing value"):
        write_data(pd.DataFrame({"a": ["", "x"]}), tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("1,2,3\n4,5,6\n7,8,8\n", [1, 2, 3]),
        ("5.1;3.5;setosa\n4.9;3.0;virginica\n4.7;3.2;virginica\n", [5.1, 3.5, "setosa"]),
        ("yes,no\nno,no\nyes,yes\n", ["yes", "no"]),
        ("1.5\n2.5\n0.5\n", [1.5]),
        ("A title\n1.5,,2\n2.5,1,3\n0.5,2,4\n", [1.5, None, 2]),
    ],
)
def test_no_header(read, text, first):
    with pytest.warns(UserWarning, match="is read as the header, but looks like data.*=False"):
        read(text)
    found = plain(read(text, header=False))
    assert [found[k][0] for k in range(len(found))] == first and len(found[0]) == 3
    assert len(read(text, header=True)) == 2


@pytest.mark.parametrize("header", ["0,1,2", "place,2019,2020", "dose,0.5,1"])
def test_numbers_that_are_headings(read, header):
    assert len(read(f"{header}\n{'a' if 'place' in header else 7},3,4\n")) == 1


def test_no_header_with_a_model(read):
    text, model = "0,0\n1,1\n1,0\n0,1\n", gmexp.compile(nx.path_graph(2), "discrete_mrf")
    with pytest.warns(UserWarning, match="row 3 is read as the header"):
        read(text, model)
    assert plain(read(text, model, header=False)) == {0: [0, 1, 1, 0], 1: [0, 1, 0, 1]}
    with pytest.raises(DataError, match="no header names any.*header=False"):
        read(text, real("x", "y"))
    with pytest.raises(DataError, match="has 2 columns and no header, and the model has 3"):
        read(text, real("x", "y", "z"), header=False)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("Grand total:;9;", "is labelled 'Grand total:'"),
        ("Mean;2,5;5", "is labelled 'Mean'"),
        ("Summe;10,5;21", "is the sum of the rows above"),
        (";10,5;21", "is the sum of the rows above"),
    ],
)
@pytest.mark.parametrize("model", [None, real("a", "b")])
def test_a_row_of_totals_is_named_and_kept(read, last, message, model):
    text = "name;a;b\np;1;2\nq;2;5\nr;3;5\ns;4,5;9\n"
    with pytest.warns(UserWarning, match=f"row 6 {message}"):
        assert len(read(text + last, model)) == 5
    assert len(read(text + "t;10,5;20", model)) == 5


@pytest.mark.parametrize(
    "top", ["kg,cm,", "[kg],-,name", "kg,,", "kg,m/s,\nmean,max,", "°C,1/s,NA"]
)
def test_a_row_of_units_is_named_and_kept(read, top):
    with pytest.warns(UserWarning, match="row 3 looks like units .* in 'w'.* are read as text"):
        frame = read(f"w,h,who\n\n{top}\n61.5,170,Al\nNA,165,Bo\n80,182,Cy\n", missing="NA")
    assert frame["w"].iloc[0] == top.split(",")[0] and frame["w"].iloc[-1] == "80"


@pytest.mark.parametrize("rows", ["<1,3\n2,4\n5,6", "more,x\n2,y\nmore,x", "NA,?\n1,2\n3,4", "a,b"])
def test_other_first_rows_are_not_taken_for_units(read, rows):
    assert len(read(f"u,v\n{rows}\n")) == rows.count("\n") + 1


@pytest.mark.parametrize("word", ["#DIV/0!", "<0.01", "-", "\uff15"])
@pytest.mark.parametrize("at", [0, 7, 29])
def test_a_word_among_numbers_is_named_and_kept(read, word, at):
    cells = [word if k == at else f"{k}.5" for k in range(30)]
    text = "a,b\n" + "".join(f"{k % 3},{cell}\n" for k, cell in enumerate(cells))
    with pytest.warns(UserWarning, match=f"row {at + 2}, column 'b': '{word}' is not a number"):
        assert read(text)["b"].tolist() == cells
    assert read(text, missing=word)["b"].isna().tolist() == [k == at for k in range(30)]


def test_a_few_numbers_and_a_word_are_labels(read):
    assert read("children\n" + "0\n1\n2\n3+\n" * 20)["children"].nunique() == 4


def test_total_may_be_a_state(read):
    read("eclipse,n\npartial,1\npartial,4\ntotal,2\n", discrete(eclipse=["partial", "total"]))
    read("eclipse,n\ntotal,1\npartial,4\ntotal,2\n")


def test_many_unmatched_headings_are_not_all_compared(read, monkeypatch):
    searches = []
    monkeypatch.setattr("gmexp.formats.text.nearest", lambda *given: searches.append(given))
    header = ",".join(["x0", *(f"y{k}" for k in range(1000))])
    read(f"{header}\n{'1,' * 1000}1\n", real(*(f"x{k}" for k in range(1000))))
    assert len(searches) == 10
