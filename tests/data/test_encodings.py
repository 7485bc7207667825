"""Readers detect a file's encoding or take it from `encoding`, and flag one that is a guess."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from error_codes import raises_code
from table_loading import load_split

from leakmeter import InputError
from leakmeter.data.dataset import GUESSED_ENCODING_MISMATCH, DataConfig, InputSchema
from leakmeter.data.files import TextDecoder
from leakmeter.data.tables.sample import load_sample
from leakmeter.data.texts.loading import load_corpus, read_text_records

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("empty_working_directory")]

CITIES = {
    "cp1250": "Łódź Kraków Gdańsk Poznań Wrocław Elbląg",
    "cp1251": "Москва Казань Тверь Омск Пермь Томск",
    "cp1252": "Köln Málaga Orléans Århus £5 Þórshöfn",
    "cp1253": "Αθήνα Πάτρα Λάρισα Βόλος Χανιά Ξάνθη",
    "cp1257": "Rīga Liepāja Šiauliai Klaipėda Panevėžys Pärnu",
    "cp950": "臺北 高雄 臺中 基隆 新竹 嘉義",
}


def create_table(encoding):
    """Return a table of cities whose names `encoding` can represent."""
    rng = np.random.default_rng(0)
    stops = pd.DataFrame(rng.choice(CITIES[encoding].split(), (300, 6))).add_prefix("stop")
    return stops.assign(y=rng.integers(2, size=300))


def write_csv(table, name, encoding):
    Path(name).write_text(table.to_csv(index=False), encoding)
    return name


def write_file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read_responses(source):
    return [text.response for text in read_text_records(source, "members")[0]]


@pytest.mark.parametrize("encoding", ["cp1251", "cp1252", "cp1253", "cp950"])
def test_encoding_is_detected_and_named_in_warning(encoding):
    table = create_table(encoding)
    path = write_csv(table, "a.csv", encoding)
    schema = InputSchema(categories=dict.fromkeys(range(6), CITIES[encoding].split()))
    for split in (
        load_split(path, schema, DataConfig("y"), "members"),
        load_sample(path, schema, "y", "data"),
    ):
        assert split.table.to_dict("list") == table.drop(columns="y").to_dict("list")
        (warning,) = split.warnings
        assert ("big5" if encoding == "cp950" else encoding) in warning


@pytest.mark.parametrize("encoding", ["cp1250", "cp1257"])
def test_wrongly_guessed_encoding_is_rejected_if_categories_are_declared(encoding):
    table = create_table(encoding)
    path = write_csv(table, "a.csv", encoding)
    schema = InputSchema(feature_names=["stop0"], categories={"stop0": CITIES[encoding].split()})
    with pytest.raises(InputError, match="--encoding") as error_info:
        load_split(path, schema, DataConfig("y"), "members")
    assert error_info.value.code in ("unknown-categories", "undecodable-file")
    split = load_split(path, schema, DataConfig("y", encoding=encoding), "members")
    assert list(split.table.stop0) == list(table.stop0)


def write_ambiguous_csv(encoding="cp1252"):
    """Write a table whose only non-ASCII byte is a different letter in each Latin code page."""
    table = pd.DataFrame({"x": np.arange(60) / 2, "code": ["ñ", "a", "b"] * 20, "y": [0, 1] * 30})
    return write_csv(table, "a.csv", encoding)


def test_guessed_encoding_is_mismatch_without_declared_categories():
    split = load_split(write_ambiguous_csv(), InputSchema(), DataConfig("y"), "members")
    assert split.mismatches == [GUESSED_ENCODING_MISMATCH]


@pytest.mark.parametrize(("encoding", "word"), [("cp1250", "żółć"), ("cp1254", "küçüğü")])
def test_latin_code_page_is_guessed_despite_consecutive_accented_letters(encoding, word):
    decoder = TextDecoder()
    decoder.resolve_encoding(Path(write_file("a.txt", f"{word}\n".encode(encoding) * 20)))
    assert decoder.is_guessed


def test_sample_with_guessed_encoding_is_rejected_without_declared_categories():
    with raises_code("ambiguous-encoding") as error_info:
        load_sample(write_ambiguous_csv(), InputSchema(), "y", "data")
    error_info.match(r"a\.csv.*--encoding")


@pytest.mark.parametrize(
    ("file_encoding", "encoding", "categories", "expected"),
    [
        ("cp1252", "cp1252", {}, "ñ"),
        ("cp1252", "cp1250", {}, "ń"),
        ("cp1252", None, {"code": ["a", "b", "ñ"]}, "ñ"),
        ("utf-8", None, {}, "ñ"),
    ],
)
def test_option_categories_or_unicode_resolve_ambiguous_encoding(
    file_encoding, encoding, categories, expected
):
    path = write_ambiguous_csv(file_encoding)
    schema = InputSchema(feature_names=["x", "code"], categories=categories)
    for split in (
        load_split(path, schema, DataConfig("y", encoding=encoding), "members"),
        load_sample(path, schema, "y", "data", encoding=encoding),
    ):
        assert split.table.code[0] == expected
        assert not split.mismatches


def test_categories_of_ascii_column_do_not_confirm_guessed_encoding():
    table = pd.read_csv(write_ambiguous_csv(), encoding="cp1252").assign(sex=["f", "m"] * 30)
    path = write_csv(table, "b.csv", "cp1252")
    schema = InputSchema(feature_names=["code", "sex"], categories={"sex": ["f", "m"]})
    split = load_split(path, schema, DataConfig("y"), "members")
    assert split.mismatches == [GUESSED_ENCODING_MISMATCH]
    with raises_code("ambiguous-encoding"):
        load_sample(path, schema, "y", "data")


def test_guessed_encoding_is_accepted_if_only_unused_columns_are_not_ascii():
    path, schema = write_ambiguous_csv(), InputSchema(feature_names=["x"])
    assert not load_split(path, schema, DataConfig("y"), "members").mismatches
    assert len(load_sample(path, schema, "y", "data")) == 60


@pytest.mark.parametrize(
    ("name", "encoding", "code"),
    [
        ("a.csv", "klingon", "unknown-encoding"),
        ("a.csv", "hex", "unknown-encoding"),
        ("a.csv", "utf-8", "undecodable-file"),
        ("a.jsonl", "cp1251", "not-utf-8"),
    ],
)
def test_invalid_encoding_is_rejected(name, encoding, code):
    Path(name).write_text("text,y\nМосква,1\n", "cp1251")  # noqa: RUF001
    with raises_code(code):
        load_split(name, InputSchema(), DataConfig("y", encoding=encoding), "members")
    with raises_code(code):
        read_text_records(name, "members", decoder=TextDecoder(encoding))


def test_corpus_warns_only_about_files_that_are_not_ascii():
    Path("a.txt").write_text("Москва", "koi8-r")
    Path("b.txt").write_text("Moscow", "koi8-r")
    sources = {"members": "a.txt", "non-members": "b.txt"}
    splits = load_corpus(sources, DataConfig(encoding="koi8-r"), read_text_records).splits
    assert splits["members"].features[0].response == "Москва"
    assert "koi8-r" in splits["members"].warnings[0]
    assert not splits["non-members"].warnings


def test_long_utf_8_lines_are_decoded_as_utf_8():
    expected = ["x" * offset + "你好世界" * 3000 for offset in range(3)]
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in expected)
    assert read_responses(write_file("a.jsonl", "\n".join(lines))) == expected


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1252", "Sjúklingurinn var lagður inn á þriðjudag og fór heim í nýjum bíl."),
        ("cp1252", "The patient paid £5 for a room at 20°C, and went home."),
        ("cp1250", "Pacjent został przyjęty rano, a wieczorem wrócił już do domu."),
        ("cp1251", "Пациент поступил утром, и вечером был выписан домой."),
        ("cp1253", "Έφτασε νωρίς το πρωί και έφυγε το βράδυ."),
        ("cp1255", "המטופל הגיע בבוקר וחזר הביתה בערב"),
        ("cp1257", "Pacientas atvyko rytą, o vakare grįžo į savo namus iš ligoninės."),
        ("cp874", "ผู้ป่วยเข้าโรงพยาบาลในตอนเช้า"),
        ("cp950", "病人早上住院。一個星期以後出院了。"),
        ("cp1254", "Şoför sabah geldi ve öğleden sonra iyileşti."),
        ("cp1256", "وصل مريض جديد في وقت مبكر"),
        ("cp932", "患者は朝に入院しました。"),
        ("gb18030", "病人早上住院，一周以后出院了。"),  # noqa: RUF001
        ("cp949", "환자는 아침에 입원했습니다."),
    ],
)
def test_windows_code_page_of_prose_is_detected(encoding, line):
    Path("documents").mkdir()
    write_file("documents/a.txt", f"{line}\r\n".encode(encoding) * 3)
    assert read_responses("documents") == [f"{line}\n" * 3]
    for name, header, row in (
        ("a.txt", "", line),
        ("a.csv", "id,text\r\n", f'1,"{line}"'),
    ):
        assert (
            read_responses(write_file(name, (header + f"{row}\r\n" * 20).encode(encoding)))
            == [line] * 20
        )


@pytest.mark.parametrize("cell_format", ["£{}", "{} €", "{}°C", "{} µg", "{}½"])
def test_table_with_only_symbols_is_decoded_as_cp1252(cell_format):
    cells = [f"size {cell_format.format(index)}" for index in range(99)]
    content = "a,b,y\n" + "".join(
        f"{index}.5,{cell},{index % 2}\n" for index, cell in enumerate(cells)
    )
    path = write_file("a.csv", content.encode("cp1252"))
    assert list(load_split(path, InputSchema(), DataConfig("y"), "members").features.b) == cells


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ["", " ", "\r\n", "\n\ufeff"])
def test_concatenated_json_documents_are_read_in_any_unicode_encoding(encoding, separator):
    content = separator.join(['{\n  "text": "Köln"\n}', '{"text": "Oslo"}'])
    Path("a.json").write_bytes(content.encode(encoding))
    texts = read_text_records("a.json", "members")[0]
    assert [text.response for text in texts] == ["Köln", "Oslo"]
