import pytest

from agent_sync import create_smart_agent
from agent_sync.plugins.skills import Skills
from agent_sync.testing import ScriptedModel, call
from tests.smart.support import results

pytest.importorskip("yaml", reason="needs the 'skills' extra")

SKILL = "---\nname: refunds\ndescription: How to pay back. Café rules.\n---\n\n# Steps\n\n---\nAsk first.\n"


def write(root, text=SKILL, name="refunds", encoding="utf-8"):
    folder = root / name
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_bytes(text.encode(encoding))
    return folder


def load(root, **arguments):
    model = ScriptedModel(call("load_skill", **{"name": "refunds", **arguments}), "Done.")
    return results(create_smart_agent(model, skills=root).invoke("Go"))[0]


def test_a_skill_is_listed_by_description_and_loaded_on_demand(tmp_path):
    folder = write(tmp_path)
    (folder / "references").mkdir()
    (folder / "references/limits.md").write_text("At most 50.")
    (folder / "form.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "README.md").write_text("Not a skill.")
    description = Skills(tmp_path).description
    assert description.endswith("\n- refunds: How to pay back. Café rules.") and "Ask first" not in description
    assert load(tmp_path).text == "# Steps\n\n---\nAsk first.\n\nFiles of this skill:\nform.png\nreferences/limits.md"
    assert load(folder, file="references/limits.md").text == "At most 50."
    assert load([folder / "SKILL.md"], file="form.png").media[0].media_type == "image/png"
    (folder / "form.png").write_text("version https://git-lfs.github.com/spec/v1")
    assert load(tmp_path, file="form.png").is_error
    assert load(tmp_path, name="other").text.endswith("The skills are: refunds.")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SKILL.replace("\n", "\r\n"),
        "\n" + SKILL.replace("---\nname", "--- \nname").rstrip(),
        SKILL.replace("description: How to pay back. ", "description: >\n  How to pay back.\n  "),
        SKILL.replace("name: refunds", 'name: "refunds"  # id\nlicense: MIT\nmetadata:\n  version: 1.0'),
    ],
)
def test_files_as_people_save_them_are_the_same_skill(tmp_path, text):
    skill = Skills(write(tmp_path, text)).skills["refunds"]
    assert (skill.description, skill.instructions) == ("How to pay back. Café rules.", "# Steps\n\n---\nAsk first.")


def test_a_name_that_looks_like_a_number_stays_text(tmp_path):
    assert list(Skills(write(tmp_path, SKILL.replace("refunds", "007"), "007")).skills) == ["007"]


@pytest.mark.parametrize(
    ("front_matter", "name", "description", "warning"),
    [
        ("name: refunds\ndescription: " + "Pay. " * 300, "refunds", ("Pay. " * 300).strip(), "longer than"),
        ("name: refunds\ndescription: " + "x" * 5000, "refunds", "x" * 4096, "only the first"),
        ("name: Acme Refunds\ndescription: Pay.", "Acme Refunds", "Pay.", "not its folder's"),
        ("description: Pay.", "refunds", "Pay.", "no name"),
        ("name: refunds\ndescription:", "refunds", "Steps Ask first.", "no description"),
        ("description: Use when: asked,\n  or told.\nname: refunds", "refunds", "Use when: asked, or told.", "YAML"),
        ("name: refunds\ndescription: Pay.\nExamples:\n- `one`\nmodel: x", "refunds", "Pay. Examples: - `one`", "YAML"),
        ('name: refunds\ndescription: "Say "sorry"."', "refunds", 'Say "sorry".', "YAML"),
        ("name: 'refunds'\ndescription: >-\n\tPay.\nhint: [a] [b]", "refunds", "Pay.", "YAML"),
        ("name: refunds\ndescription: [TODO: say when]", "refunds", "[TODO: say when]", ""),
        ("name: refunds\ndescription: Ask in #billing first.", "refunds", "Ask in #billing first.", ""),
        ("Name: refunds\nDescription: Pay.", "refunds", "Pay.", ""),
    ],
    ids=lambda value: value[:30],
)
def test_a_skill_that_bends_the_format_is_loaded(tmp_path, caplog, front_matter, name, description, warning):
    write(tmp_path, f"<!-- Generated. -->\n---\n{front_matter}\n---\n# Steps\n\nAsk first.\n\nThen pay.")
    assert {key: skill.description for key, skill in Skills(tmp_path).skills.items()} == {name: description}
    assert warning in caplog.text and bool(warning) == (str(tmp_path) in caplog.text)
    assert load(tmp_path, name=name).text == "# Steps\n\nAsk first.\n\nThen pay."


def test_a_skill_that_cannot_be_used_does_not_lose_the_others(tmp_path, caplog):
    write(tmp_path)
    write(tmp_path, "", "empty")
    write(tmp_path, name="wide", encoding="utf-16")
    (tmp_path / "dangling").mkdir()
    (tmp_path / "dangling/SKILL.md").symlink_to("missing")
    assert list(Skills(tmp_path).skills) == ["refunds"]
    causes = [record.getMessage().rpartition(": ")[2] for record in caplog.records]
    assert causes == [
        "No such file or directory.",
        "it has no description and no instructions.",
        "it is not UTF-8 text; save it as UTF-8.",
    ]


def test_skills_are_found_as_repositories_arrange_them(tmp_path):
    folder = write(tmp_path / ".agents/skills/money")
    (folder / "SKILL.md").rename(folder / "skill.md")
    write(folder / "templates", name="blank")
    write(tmp_path / "node_modules", name="foreign")
    write(tmp_path, "# Notes\nKeep them short.", "notes")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert Skills(tmp_path).description.endswith("Café rules.\n- notes: Notes Keep them short.")
    assert list(Skills(tmp_path).skills) == ["refunds", "notes"]


def test_of_two_skills_with_one_name_the_first_keeps_it(tmp_path, caplog):
    folders = write(tmp_path / "a"), write(tmp_path / "b"), write(tmp_path / "c", name="returns")
    skills = Skills(*folders).skills
    assert {name: skill.folder for name, skill in skills.items()} == {"refunds": folders[0], "returns": folders[2]}
    assert f"{folders[1]} was left out" in caplog.text


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no skill"):
        Skills(tmp_path)
    with pytest.raises(ValueError, match="is not a folder"):
        Skills(tmp_path / "missing")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        Skills(write(tmp_path / "wide", encoding="utf-16"))


@pytest.mark.parametrize(
    "path", ["../outside.txt", "..\\outside.txt", "{root}/outside.txt", "link", "up/outside.txt", ".env", "a\0b", "."]
)
def test_no_path_leads_out_of_the_folder_or_to_a_hidden_file(tmp_path, path):
    folder = write(tmp_path)
    (tmp_path / "outside.txt").write_text("private")
    (folder / ".env").write_text("private")
    (folder / "link").symlink_to(tmp_path / "outside.txt")
    (folder / "up").symlink_to(tmp_path)
    result = load(folder, file=path.format(root=tmp_path))
    assert result.is_error and "has no file" in result.text
    assert "Files of this skill" not in load(folder).text


def test_a_binary_file_is_an_error_result(tmp_path):
    (write(tmp_path) / "data.bin").write_bytes(b"\xff\xfe\x00")
    assert "is not UTF-8 text" in load(tmp_path, file="data.bin").text
