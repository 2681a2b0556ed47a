"""However a table or a tuning file is broken, planning a build works or gives a located error."""

import json
import os
from random import Random

import tilewheel as tw
from tilewheel.build.config import read_config
from tilewheel.build.planning import Planner, load_project
from tilewheel.build.tuning import source_digests

MUTANTS = int(os.environ.get("MUTANTS", 150))
TABLE = """kernels = [ "src/mypkg/kernels.py" ] \n targets = [ "cpu:generic" , "toypy:boxed" ] \n
    shapes . scale = [ { N = 2 , T = "f32" } ] \n options . toypy = { note = 1 } \n exclude . toyc = [ "scale" ] \n
    options . cpu = { tile = 8 , tiles = { n = 16 } , threads = 2 }"""
TUNING = """{ "version" : 1 , "entries" : [ \n { "kernel" : "scale" , "target" : "cpu:generic" , "variant" :
    { "T" : "f32" } , "source" : DIGEST , "options" : { "tiles" : { "n" : 64 } , "threads" : 1 } } \n ] }"""
ODDITIES = ['""', '":"', '"."', '"/"', '"\\u0000"', '"\\ud800"', '"É"', f'"{"a" * 5000}"', "[]", "{}", "[[]]", "true"]
ODDITIES += ["null", "NaN", "nan", "0", "-1", "1e9", "1e999", "2000-01-01", "9" * 30, "9" * 5000, "0x" + "f" * 5000]
ODDITIES += ["[" * 2000 + "]" * 2000, "\ufeff", "\0", "\r", ""]


def mutants(text):
    """Most put a value in a value's place, since other changes seldom get past the parser."""
    tokens = [token for token in text.split(" ") if token]
    words = [place for place, token in enumerate(tokens) if token[0] == '"' or token.isalnum()]
    for seed in range(MUTANTS):
        random, mutant = Random(seed), list(tokens)
        for _ in range(random.choice([1, 1, 2])):
            places = words if random.random() < 0.8 else range(len(tokens))
            mutant[random.choice(places)] = random.choice([tokens[random.choice(places)], random.choice(ODDITIES)])
        yield " ".join(mutant)


def outcome(project, mutant):
    said = []
    try:
        config = read_config(project.root)
        files, planner = load_project(config), Planner(config, said.append)
        planner.plan(*files)
        planner.warn_of_unused_tuning(files)
    except tw.Error as error:
        assert error.location is not None and str(error), mutant[:999]
        return "refused"
    except Exception as error:
        raise AssertionError(mutant[:999]) from error
    return "warned" if any("warning" in line for line in said) else "planned"


def test_mutated_tables(project):
    outcomes = set()
    for mutant in mutants(TABLE):
        project.configure("", kernels=mutant)
        outcomes.add(outcome(project, mutant))
    assert outcomes == {"planned", "refused"}


def test_mutated_tuning_files(project):
    project.configure('targets = ["cpu:generic"]')
    (file,) = load_project(read_config(project.root))
    outcomes = set()
    for mutant in mutants(TUNING.replace("DIGEST", json.dumps(source_digests(file.kernels["scale"])[0]))):
        project.write("tilewheel-tuning.json", mutant)
        outcomes.add(outcome(project, mutant))
    assert outcomes == {"planned", "warned", "refused"}
