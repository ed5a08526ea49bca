"""The doctor must name each lasting fault of the test device."""

import argparse
import json

from workbench import harness, in_parallel, scratch, verdict

KINDS = {
    "native_crash": ["abort", "segfault", "unfused_crash"],
    "hang": ["hang"],
    "optimizer": ["unfused_error"],
    "command_buffer": ["command_buffer"],
    "leak": ["leak"],
    "slow": ["delay", "unfused_delay"],
    "out_of_memory": ["oom"],
    "spurious_shape": ["spurious_shape"],
    "unknown": ["unknown_error"],
    "missing_kernel": ["missing_addn"],
    "wrong_result": ["wrong_relu", "wrong_gradient", "wrong_update", "bad_fusion", "stuck_random"],
    "plugin_load": ["load_error", "load_abort"],
}
SETTINGS = {"delay": {"amount": 20}, "unfused_delay": {"amount": 20}}


def is_named(cwd, fault, kind):
    process = harness.start(cwd, "--json", program="macml-doctor", faults={fault: SETTINGS.get(fault, True)})
    probes = json.loads(harness.finish(process, cwd).screen)["probes"]
    found = {probe["probe"]: probe["kind"] for probe in probes if probe["result"] == "fault"}
    print(f"{fault}: {found}", flush=True)
    return kind in found.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS, action="append")
    cases = [(fault, kind) for kind in parser.parse_args().only or KINDS for fault in KINDS[kind]]
    with scratch() as folder:
        named = in_parallel(lambda case: is_named(folder / case[0], *case), cases)
    print(f"{sum(named)} of {len(cases)} faults are named.")
    verdict(all(named))
