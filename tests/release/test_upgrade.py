"""A job that the release's own programs started finishes after the changelog's upgrade steps, and passes its audit."""

import json
import os
from pathlib import Path

import pytest

from fedloom.common.retry import poll_until
from tests.doc_scripts import open_shell

RELEASE_COMMAND = os.environ.get("FEDLOOM_TEST_RELEASE")
ROUND_COUNT = 30

pytestmark = pytest.mark.skipif(not RELEASE_COMMAND, reason="FEDLOOM_TEST_RELEASE does not name the release's command")

FUNCTIONS = """
release() { env -u PYTHONPATH "$FEDLOOM_TEST_RELEASE" "$@"; }
sign_in() {
    export FEDLOOM_GATEWAY=$($CLI network status net | awk -v us=$1 '$1 == us { print $3 }')
    export FEDLOOM_TOKEN=$(cat $1.token)
}
"""

START_WITH_RELEASE = """
CLI=release
release init
release network up $LEDGER_OPTION net
for org in Org1 Org2 Org3; do
    printf '[datasets.my-table]\\nheld_out = { path = "%s", hold_out = 0.2 }\\n' $PWD/patients.csv \\
        >> net/$org/aggregator/aggregator.toml
    release tokens create net/$org/gateway/gateway.toml admin --role admin > $org.token
    release cert request $org-identity ward
    release cert issue net/$org $org-identity/ward.request.pem --out $org.grant.json
    release cert accept $org-identity $org.grant.json
    store=$(python -c "import json; print(json.load(open('$org.grant.json'))['store'])")
    sed -e "s/^store = .*/store = \\"$store\\"/" -e "s/^identity = .*/identity = \\"$org-identity\\"/" \\
        -e "s/^max_alpha = .*/max_alpha = 0.1/" node.toml > $org.toml
done
release network down net
release network up $LEDGER_OPTION net
sign_in Org1
release jobs propose job.toml --name trial --invite Org1=1 --invite Org2=1 --invite Org3=1 \\
    --set model.name=linear --set rounds=$ROUND_COUNT --set pool.alpha=0.05 --set pool.difficulty=4
for org in Org1 Org2 Org3; do
    sign_in $org
    release jobs approve trial --node ward
    env -u PYTHONPATH "$FEDLOOM_TEST_RELEASE" node $org.toml > $org.log 2>&1 &
done
"""

STOP_RELEASE = """
kill -KILL %1 %2 %3
release network down net
"""

UPGRADE = """
CLI=fedloom
line=$(fedloom check Org1.toml job.toml 2>&1 | tr '\\n' ' ' | grep -o 'allowed_columns = \\[[^]]*\\]' | head -1)
sed -i "s/hold_out = 0.2 }/hold_out = 0.2, $line }/" Org1.toml Org2.toml net/Org?/aggregator/aggregator.toml
fedloom network up $LEDGER_OPTION net
fedloom node Org1.toml >> Org1.log 2>&1 &
fedloom node Org2.toml >> Org2.log 2>&1 &
env -u PYTHONPATH "$FEDLOOM_TEST_RELEASE" node Org3.toml >> Org3.log 2>&1 &
sign_in Org2
timeout 400 fedloom jobs wait trial
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ledger", ["fabric", "embedded"])
def test_a_running_job_finishes_after_the_upgrade(ledger: str, tmp_path: Path, request: pytest.FixtureRequest) -> None:
    """Org3's node stays on the release, as one does during a rolling upgrade."""
    if ledger == "fabric":
        request.getfixturevalue("needs_fabric")
    with open_shell(tmp_path) as run_script, open_shell(tmp_path) as run_cleanup:
        try:
            run_script(f"{FUNCTIONS}\nROUND_COUNT={ROUND_COUNT} LEDGER_OPTION={'--embedded' * (ledger == 'embedded')}")
            run_script(START_WITH_RELEASE)

            def count_final_rounds() -> int:
                return json.loads(run_script("$CLI jobs show trial --json"))["final_rounds"]

            assert poll_until(lambda: count_final_rounds() >= 3, interval_seconds=0.1, timeout_seconds=300)
            run_script("kill -STOP %1 %2")
            rounds_before_upgrade = count_final_rounds()
            assert rounds_before_upgrade < ROUND_COUNT - 1
            run_script(STOP_RELEASE)

            run_script(UPGRADE)

            audit = json.loads(run_script("fedloom jobs audit trial --json --require-verified 2> /dev/null"))
            records = json.loads(run_script("fedloom jobs rounds trial --json"))
        finally:
            run_cleanup("fedloom network down net")

    assert (audit["status"], audit["audit"]["recomputed"]) == ("verified", ROUND_COUNT)
    assert not any(record["missing"] or record["dissenters"] for record in records)
    assert records[0]["metrics"]
    assert any(record["metrics"] for record in records[rounds_before_upgrade + 1 :])
