"""Finds what a host compiler accepts but Metal, or our portable subset, forbids.

It parses the source as clang's C++ for OpenCL, which has address spaces as Metal does.
"""

import json
import pathlib
import re
import subprocess

CLANG = ["clang", "-x", "clcpp", "-cl-std=clc++", "-cl-no-stdinc", "-target", "spir64", "-nostdinc", "-w"]
BANNED = {"LambdaExpr", "GotoStmt", "CXXNewExpr", "CXXDeleteExpr", "CXXNoexceptExpr"}
BANNED |= {"CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl"}
DECLARES = re.compile("(Var|Field|Function|Typedef|TypeAlias)Decl|(CStyle|Static|Reinterpret|Const)CastExpr")


def _clang(arguments, text):
    standin = f"-I{pathlib.Path(__file__).with_name('standin')}"
    return subprocess.run(
        [*CLANG, standin, *arguments, "-"], input=text, capture_output=True, encoding="utf-8", check=False
    )


def _broken_rules(node, spelled, in_function):
    kind = node.get("kind", "")
    pointee = re.match(r"([^*&]*)[*&]", spelled)
    unplaced = "__generic" in spelled or (pointee and not re.search("__(global|local|private)", pointee[1]))
    is_static = kind == "VarDecl" and (not in_function or "storageClass" in node)
    rules = {
        "no address space": DECLARES.search(kind) and unplaced,
        "static or program-scope variable": is_static,
        "double or long long": re.search(r"\b(double|long long)\b", spelled),
        "base class": "bases" in node,
        kind: kind in BANNED,
    }
    return [rule for rule, broken in rules.items() if broken]


def _is_recursive(calls):
    while leaves := [function for function, callees in calls.items() if not callees & calls.keys()]:
        for function in leaves:
            del calls[function]
    return bool(calls)


def constant_divisors(source):
    """Those that the optimised code divides an integer by, other than powers of two.

    Apple's compiler gets `x / 65536 % 6` wrong. PyTorch hides the dividend of such a remainder from the optimiser; we
    have none, which this shows.
    """
    code = _clang(["-O2", "-S", "-emit-llvm", "-o", "-"], source.replace("[[host_name(#name)]]", ""))
    assert code.returncode == 0, code.stderr
    operands = re.findall(r"= [su](?:div|rem) [^,]*, ([^%].*)", code.stdout)
    return {divisor for each in operands for divisor in map(int, re.findall(r"\b\d+", each)) if divisor & (divisor - 1)}


def lint(source):
    """The complaints about one translation unit. Templates are only checked as far as they are instantiated."""
    if not source.isascii():
        return ["not ASCII"]
    expanded = _clang(["-E"], source)
    # Clang allows no attribute on an explicit instantiation.
    parsed = _clang(
        ["-fsyntax-only", "-Xclang", "-ast-dump=json"], re.sub(r"\[\[host_name\(.*?\)\]\]", "", expanded.stdout)
    )
    if expanded.returncode or parsed.returncode:
        return [expanded.stderr + parsed.stderr]
    found, calls, first_declaration = [], {}, {}

    def walk(node, function, name):
        if node.get("isImplicit"):
            return
        spelled = node.get("type", {}).get("qualType", "")
        if node.get("kind") == "FunctionDecl":
            function = first_declaration[node["id"]] = first_declaration.get(node.get("previousDecl"), node["id"])
            name, spelled = node["name"], spelled.split("(")[0]
        found.extend(f"{rule}: '{spelled}' in {name}" for rule in _broken_rules(node, spelled, function is not None))
        if node.get("referencedDecl", {}).get("kind") == "FunctionDecl":
            calls.setdefault(function, set()).add(node["referencedDecl"]["id"])
        for child in node.get("inner", []):
            walk(child, function, name)

    walk(json.loads(parsed.stdout), None, "program scope")
    graph = {function: {first_declaration.get(each, each) for each in callees} for function, callees in calls.items()}
    return found + ["recursion"] * _is_recursive(graph)
