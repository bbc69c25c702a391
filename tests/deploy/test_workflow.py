from tests.deploy.shipped import ROOT, check


def test_the_workflow_follows_githubs_schema():
    workflow = ROOT / ".github/workflows/ci.yml"
    check("check-jsonschema", "--builtin-schema", "vendor.github-workflows", workflow)
