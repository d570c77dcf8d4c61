import runpy


def test_the_reference_is_what_the_schemas_say(request):
    script = runpy.run_path(str(request.config.rootpath / "docs/reference.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["page"]()
    assert is_current, "docs/keys.md is out of date; run `python docs/reference.py`"
