import json
import re
from pkgutil import resolve_name

from tests.support.sources import sources
from tools.evidence.limits import LIMITS, stated
from tools.harness.processes import output_of


def test_the_page_states_each_limit_as_the_code_has_it():
    named = {constant: number for _, number, constant in stated() if constant}
    assert {constant: resolve_name(":".join(constant.rsplit(".", 1))) for constant in named} == named


def test_the_page_leaves_out_no_limit_of_the_code():
    defined = {
        f"{module}.{name}"
        for module, source in sources()
        for name in re.findall(r"^MAX_\w+", source, re.MULTILINE)
    }
    assert len(defined) > 40
    assert defined - {constant for _, _, constant in stated()} == set()


def test_input_at_each_limit_is_taken_and_past_it_refused_in_little_memory_and_time():
    source = """
        import json, resource
        from tools.evidence.limits import push
        from tools.evidence.tally import Tally
        resource.setrlimit(resource.RLIMIT_CPU, (40, 40))  # Anything quadratic in the far sizes takes hours.
        push(tally := Tally(), quickly=True)
        print(json.dumps([tally.broken, tally.faults]))
    """
    broken, tried = json.loads(output_of(source))
    assert broken == []
    assert tried > 2 * len(LIMITS)
