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
    (folder / "form.png").write_bytes(b"\x89PNG")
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
    ("text", "words"),
    [
        ("", "two lines of ---"),
        ("---\nname: refunds\n", "two lines of ---"),
        ("---\n---\n", "it has no name"),
        ("---\n- a\n---\n", "it has no name"),
        (SKILL.replace("refunds", "Re--funds"), "lower-case"),
        (SKILL.replace("refunds", "returns"), "is not its folder's"),
        (SKILL.replace("description", "about"), "needs a description"),
        (SKILL.replace("Café", "x" * 1024), "needs a description"),
        (SKILL.replace("Café", "Use when: asked"), "line 3 is not valid YAML"),
    ],
)
def test_a_malformed_skill_is_refused_with_its_path(tmp_path, text, words):
    with pytest.raises(ValueError, match=words) as caught:
        Skills(write(tmp_path, text).parent)
    assert str(tmp_path / "refunds" / "SKILL.md") in str(caught.value)


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no skill"):
        Skills(tmp_path)
    with pytest.raises(ValueError, match="is not a folder"):
        Skills(tmp_path / "missing")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        Skills(write(tmp_path / "wide", encoding="utf-16"))
    with pytest.raises(ValueError, match="Two skills are named 'refunds'"):
        Skills(write(tmp_path / "a"), write(tmp_path / "b"))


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
