"""The command behind tests/outside/run."""

import argparse
import fnmatch
import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

import report
from brokers import BROKERS
from execution import Run
from suite import HOME


def parse_arguments():
    parser = argparse.ArgumentParser(prog="tests/outside/run")
    parser.add_argument("suite")
    parser.add_argument("patterns", nargs="*", help="parts of the names of the tests to run")
    parser.add_argument("--only", choices=BROKERS, help="take the other's results as last saved")
    parser.add_argument("--jobs", type=int, help="how many tests run at once on each broker")
    parser.add_argument("--prepare", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_intermixed_args()


def main():
    arguments = parse_arguments()
    suite = importlib.import_module(arguments.suite).SUITE
    home = HOME / arguments.suite
    home.mkdir(parents=True, exist_ok=True)
    if arguments.prepare:
        suite.prepare()
        return
    patterns = [f"*{pattern}*" for pattern in arguments.patterns or [""]]
    tests = [t for t in suite.tests() if any(fnmatch.fnmatchcase(t.name, p) for p in patterns)]
    if not tests:
        sys.exit("No test has such a name.")

    def results_on(broker):
        file = home / f"{broker}.json"
        if arguments.only in (None, broker):
            results = Run(suite, broker, home / broker).all(tests, arguments.jobs or suite.jobs)
            report.save(file, suite.version, results)
        return report.load(file, suite.version)

    with ThreadPoolExecutor() as pool:
        results = dict(zip(BROKERS, pool.map(results_on, BROKERS), strict=True))
    print(f"\n{arguments.suite} {suite.version}: {len(tests)} tests, with their output in {home}")
    for reason, count in suite.left_out().items():
        print(f"Not run, {reason}: {count}")
    sys.exit(0 if report.compare(tests, results) else 1)


main()
