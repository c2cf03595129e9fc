import csv
import gzip
import json
import os
import re
import stat
from collections import defaultdict

import pytest

from hushgrad.data.readers import read
from hushgrad.data.settings import DataSettings
from tests.cli.helper import hushgrad

EXPORT = """\
ticket_id,customer_id,message_id,sent,role,German,English
t1,007,m2,2024-01-31 10:05,agent,"Hallo #NAME#, hier #NAME-1#.","Hello #NAME#, this is #NAME-1#."
t2,,m3,2024-01-31 11:00,agent,Hallo #NAME#,Hello #NAME#
t1,007,m1,2024-01-31 10:00,customer,Ich bin #NAME# (#EMAIL#),I am #NAME# (#EMAIL#)
t2,007,m4,2024-01-31 11:01,customer,TRUE,12.0
t2,,m5,2024-01-31 11:02,customer,?,NA
"""


def prepare(tmp_path, *args):
    out = tmp_path / "out.jsonl"
    result = hushgrad("prepare", *args, "--out", out, "--overwrite", "--json").json()
    return [json.loads(line) for line in out.read_text("utf-8").splitlines()], result


def saved(tmp_path, name, content):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (tmp_path / name).write_text(text, "utf-8")
    return tmp_path / name


def stored(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(csv.DictReader(file)) if ".csv" in path.name else json.load(file)


@pytest.fixture
def export(tmp_path):
    return saved(tmp_path, "export.csv", EXPORT)


def test_an_export_needs_no_flags(tmp_path, export):
    rows, result = prepare(tmp_path, export)
    customer, agent = (each["value"] for each in rows[0]["details"])
    email, other = rows[1]["details"][1]["value"], rows[2]["details"][0]["value"]
    assert len({customer, agent, other}) == 3
    assert [(row["de"], row["en"], row["doc_id"]) for row in rows] == [
        (
            f"Agent: Hallo {customer}, hier {agent}.",
            f"Agent: Hello {customer}, this is {agent}.",
            "t1",
        ),
        (f"Kunde: Ich bin {customer} ({email})", f"Customer: I am {customer} ({email})", "t1"),
        (f"Agent: Hallo {other}", f"Agent: Hello {other}", "t2"),
        ("Kunde: TRUE", "Customer: 12.0", "t2"),
        ("Kunde: ?", "Customer: NA", "t2"),
    ]
    assert rows[1]["details"][1] == {"type": "email", "value": email, "locale": "de_DE"}
    assert rows[3]["details"] == []
    assert [row["customer_id"] for row in rows] == ["007"] * 5
    assert (result["sentences"], result["dialogues"]) == (5, 2)
    assert result["sentences_per_dialogue"] == {"min": 2, "median": 2.5, "mean": 2.5, "max": 3}
    assert result["kept"] == {
        "customer_id": {"values": 1, "most_dialogues": 2, "empty_dialogues": 0}
    }
    assert result["left_out"] == ["message_id", "sent"]
    back = read(str(tmp_path / "out.jsonl"), DataSettings(unit="customer_id"))["train"]
    assert [json.loads(text) for text in back.column("details")] == [r["details"] for r in rows]


def test_the_three_forms_hold_the_same_turns(tmp_path, export):
    sentences, _ = prepare(tmp_path, export, "--order", "sent")
    assert sentences[0]["en"].startswith("Customer: I am")
    documents, result = prepare(tmp_path, export, "--order", "sent", "--form", "documents")
    assert documents[1]["de"] == " ".join(row["de"] for row in sentences[2:])
    assert result["characters_per_dialogue"]["de"]["max"] == max(len(d["de"]) for d in documents)
    assert len(documents[0]["details"]) == 3
    chats, _ = prepare(tmp_path, export, "--form", "messages", "--text", "de")
    assert chats[1]["messages"] == [
        {"role": "assistant", "content": sentences[2]["de"].removeprefix("Agent: ")},
        {"role": "user", "content": "TRUE ?"},
    ]
    assert (chats[1]["doc_id"], chats[1]["customer_id"]) == ("t2", "007")


def test_details_follow_the_seed_the_locale_and_the_dialogue_alone(tmp_path, export):
    def names(*args):
        return [row["details"][0]["value"] for row in prepare(tmp_path, *args)[0] if row["details"]]

    usual = names(export)
    lines = EXPORT.splitlines(keepends=True)
    alone = saved(tmp_path, "t2.csv", "".join(line for line in lines if not line.startswith("t1")))
    assert names(alone) == usual[-1:]
    assert not set(names(export, "--seed", 1)) & set(usual)
    assert all(re.search("[぀-鿿]", name) for name in names(export, "--locale", "ja"))
    assert "#NAME#" in prepare(tmp_path, export, "--no-fill")[0][0]["de"]


def test_any_columns_can_be_named(tmp_path):
    table = saved(
        tmp_path, "t.csv", "Export\n\nq;a;case;who;tier\nJa;Yes;1;Ann;gold\nSo;So;1;Bo;gold\n"
    )
    flags = ["--source", "q", "--target", "a", "--dialogue", "case", "--speaker", "who"]
    rows, _ = prepare(tmp_path, table, *flags, "--keep", "tier")
    assert rows[0] == {"source": "Ann: Ja", "target": "Ann: Yes", "doc_id": "1", "tier": "gold"}
    rows, _ = prepare(tmp_path, table, *flags, "--languages", "de,en", "--no-speakers")
    assert rows[0] == {"de": "Ja", "en": "Yes", "doc_id": "1"}
    chat = ["--form", "messages", "--text", "a", *flags[4:]]
    for more, roles in (([], "user assistant"), (["--assistant", "ann"], "assistant user")):
        rows, _ = prepare(tmp_path, table, *chat, *more)
        assert [each["role"] for each in rows[0]["messages"]] == roles.split()


def test_aligned_text_files(tmp_path):
    german = saved(tmp_path, "a.de", 'Ja, "gut\r\nNein\u2028doch\r\n\r\nDanke\r\n')
    english = saved(tmp_path, "a.en", "Yes\nNo\n\nThanks\n\n")
    rows, _ = prepare(tmp_path, german, english)
    assert [(row["de"], row["en"]) for row in rows] == [
        ('Ja, "gut', "Yes"),
        ("Nein\u2028doch", "No"),
        ("Danke", "Thanks"),
    ]
    assert rows[0]["doc_id"] == rows[1]["doc_id"] != rows[2]["doc_id"]
    ids, who = saved(tmp_path, "ids", "1\n2\n\n2\n"), saved(tmp_path, "who", "agent\nBo\n\nBo\n")
    rows, _ = prepare(tmp_path, german, english, "--dialogue", ids, "--speaker", who)
    assert rows[2] == {"de": "Bo: Danke", "en": "Bo: Thanks", "doc_id": "2"}
    for text, phrase in (("Yes\nNo\nThanks\n", "by line 3"), ("Yes\n\nNo\nThanks\n", "Line 2 of")):
        short = saved(tmp_path, "b.en", text)
        hushgrad("prepare", german, short, "--out", tmp_path / "x").refused(phrase, "b.en")


def test_sentences_with_no_dialogues_get_no_id(tmp_path):
    table, out = saved(tmp_path, "t.csv", "de,en\nJa,Yes\n"), tmp_path / "o.jsonl.gz"
    outcome = hushgrad("prepare", table, "--out", out)
    assert "only single sentences" in outcome.err
    assert json.loads(gzip.decompress(out.read_bytes())) == {"de": "Ja", "en": "Yes"}


HEAD = "source_language,target_language,source,reference,doc_id,sender\n"
TURN = {"no": 1, "ja_speaker": "甲", "en_speaker": "A", "ja_sentence": "はい", "en_sentence": "Yes"}


@pytest.mark.parametrize(
    ("content", "flags", "phrase"),
    [
        ("de,en,doc_id\nJa,Yes,1\n\nsecret, ,1\n", [], "Line 4 of"),
        ("de,en,doc_id\nKunde: secret,Customer:,1\n", [], "that side is empty"),
        ("de,en,doc_id\nKunde: secret,Agent: Yes,1\n", [], "misaligned"),
        ("de,en,doc_id\nJa,Yes,1\nsecret,Yes,\n", [], "no id"),
        ("de,en,doc_id,role\nsecret,Yes,1,\n", [], "no speaker"),
        ('{"de": "a", "en": "b", "doc_id": 1}\n{"de": "secret", "doc_id": 1}\n', [], "Line 2 of"),
        (HEAD + "de,en,a,b,1,agent\nfr,en,secret,b,1,agent\n", [], "Line 3 of"),
        ([{"id": 1, "conversation": [TURN, TURN | {"en_sentence": ""}]}], [], "turn 2"),
        ("a,b,doc_id\nsecret,y,1\n", [], "--source and --target"),
        ("de,en,doc_id\nJa,Yes,1\n", ["--source", "fr"], "no column 'fr'"),
        ("de,en,doc_id\nJa,Yes,1\n", ["--locale", "xx"], "--locale"),
        ("de,en,doc_id\nJa,Yes,1\n", ["--form", "messages"], "--speaker"),
        ("de,en\nJa,Yes\n", ["--form", "documents"], "--dialogue"),
        ("de,en,doc_id,c\na,b,1,x\na,b,1,y\n", ["--form", "documents", "--keep", "c"], "several"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, content, flags, phrase):
    data = saved(tmp_path, "data", content)
    outcome = hushgrad("prepare", data, "--out", tmp_path / "o.jsonl", *flags)
    outcome.refused(phrase)
    assert "secret" not in outcome.err
    assert list(tmp_path.iterdir()) == [data]


def test_a_placeholder_on_one_side_is_pointed_out(tmp_path):
    table = saved(tmp_path, "t.csv", "de,en,doc_id\n#PRS-ORG#,PRS_ORG#,1\n#URL#,here,1\n")
    outcome = hushgrad("prepare", table, "--out", tmp_path / "o.jsonl")
    assert re.search(r"Line 3 of \S+ has a placeholder on one side only\.", outcome.err)


def test_nothing_is_replaced_unasked_and_the_output_is_private(tmp_path):
    data = saved(tmp_path, "data.jsonl", '{"de": "Ja", "en": "Yes", "doc_id": "1"}\n')
    before, link, out = data.read_bytes(), tmp_path / "link.jsonl", tmp_path / "new" / "o.jsonl"
    os.link(data, link)
    for target in (data, link):
        hushgrad("prepare", data, "--out", target, "--overwrite").refused("is the input")
    assert "1 sentences in 1 dialogues" in hushgrad("prepare", data, "--out", out).out
    hushgrad("prepare", data, "--out", out).refused("--overwrite")
    assert data.read_bytes() == before == out.read_bytes()
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


def test_details_are_recovered_only_where_one_reading_fits(tmp_path):
    blanks = HEAD + (
        'de,en,"#ADDRESS#, #EMAIL#","#ADDRESS#, #EMAIL#",1,customer\n'
        "en,de,Hi #NAME# #PRS_ORG#,Hallo #NAME# #PRS_ORG#,2,agent\n"
    )
    lines = {"1": ["Kunde: Weg 1, Ulm, a@b.de", "Customer: Weg 1, Ulm, a@b.de"]}
    lines["2"] = ["Agent: Hallo A B C", "Agent: Hi A B C"]
    data = saved(
        tmp_path, "d.json", [{"de": d, "en": e, "doc_id": n} for n, (d, e) in lines.items()]
    )
    rows, _ = prepare(tmp_path, data, "--placeholders", saved(tmp_path, "p.csv", blanks))
    assert [tuple(each.values()) for each in rows[0]["details"]] == [
        ("address", "Weg 1, Ulm"),
        ("email", "a@b.de"),
    ]
    assert "details" not in rows[1]


def test_maia_is_the_papers_letter_for_letter(tmp_path, real_data):
    path, joined = real_data / "maia" / "test.json.gz", defaultdict(list)
    assert prepare(tmp_path, path)[0] == stored(path)
    for row in stored(path):
        joined[row["doc_id"]].append(row)
    assert prepare(tmp_path, path, "--form", "documents")[0] == [
        {"doc_id": name} | {side: " ".join(row[side] for row in own) for side in ("de", "en")}
        for name, own in joined.items()
    ]


def test_bsds_shuffled_sentences_are_put_in_order(tmp_path, real_data):
    path, turns = real_data / "bsd" / "train_sample_sentences.json.gz", defaultdict(list)
    for record in stored(path):
        turns[record["id"]] += record["conversation"]

    def line(turn, side):
        # A few sentences begin with a stray byte-order mark.
        return turn[f"{side}_speaker"] + ": " + turn[f"{side}_sentence"].lstrip("\ufeff")

    assert prepare(tmp_path, path)[0] == [
        {"doc_id": name, "ja": line(t, "ja"), "en": line(t, "en")}
        for name, own in turns.items()
        for t in sorted(own, key=lambda turn: turn["no"])
    ]


def test_maias_placeholders_are_all_filled_on_the_right_side(tmp_path, real_data):
    path = real_data / "maia" / "placeholders.csv.gz"
    rows, result = prepare(tmp_path, path)
    assert (result["sentences"], result["dialogues"]) == (17_805, 493)
    assert "client_id" in result["notes"][0]
    owners = defaultdict(set)
    for row, raw in zip(rows, stored(path), strict=True):
        assert row["de"].startswith("Kunde: " if raw["sender"] == "customer" else "Agent: ")
        assert not re.search(r"#[A-Z][A-Z_\d-]+#|_ORG|C_ID", row["de"] + row["en"])
        if not row["details"]:
            assert row[raw["source_language"]].partition(":")[2].split() == raw["source"].split()
        for each in row["details"]:
            assert each["value"] in row["de"]
            assert each["value"] in row["en"]
            owners[each["value"]].add(row["doc_id"])
    assert max(map(len, owners.values())) == 1
