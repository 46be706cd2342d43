"""Griffe extensions that make the API pages show each public class as a user sees it.

Griffe reads the source without running it. So it cannot see a constructor that is generated from hyperparameters,
and it does not know that a private base class has no page of its own.
"""

import inspect
import pkgutil
import re

import griffe

# unistep returns these objects, and their constructors are private.
RETURNED = {
    *("Bridge", "Communicator", "Comparison", "CompileChoice", "Difference", "EngineChoice", "History", "Iterate"),
    *("LoadReport", "OptaxState", "OptaxTransformation", "Result", "Run", "Solve", "Solves", "State"),
    *("StepComparison", "StepReport", "Traffic", "UpdateReport", "Value"),
}


class Doctests(griffe.Extension):
    """Fences each `>>>` example, which Markdown would read as three nested quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(?:\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)


class PublicClasses(griffe.Extension):
    """Gives each exported class its real signature and its inherited members."""

    def on_package(self, *, pkg, **_):
        classes = {each.path: each for each in exported_classes(pkg)}
        for cls in classes.values():
            inherit_from_private_bases(cls, public=classes)
            if "__new__" in cls.members or derives_from(cls, "Configurable"):
                add_generated_constructor(cls)
            if cls.name in RETURNED:
                cls.members.pop("__init__", None)
        hidden = [(cls, name) for cls in classes.values() for name in needless_members(cls, public=classes)]
        for cls, name in hidden:
            del cls.members[name]


def exported_classes(module):
    for name in module.exports or ():
        if (member := module[str(name)]).is_class:
            yield member.final_target if member.is_alias else member
    for submodule in module.members.values():
        if not submodule.is_alias and submodule.is_module and not submodule.name.startswith("_"):
            yield from exported_classes(submodule)


def inherit_from_private_bases(cls, public):
    """List on `cls` the members that it inherits and that no public base class documents."""
    for base in cls.mro():
        if base.path in public:
            break
        for name, member in base.members.items():
            if name not in cls.members:
                cls.set_member(name, griffe.Alias(name, member))


def add_generated_constructor(cls):
    """Import the class for its signature, which needs no framework. A rule's shared keywords become `**options`."""
    is_rule = derives_from(cls, "Optimizer")
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    for each in inspect.signature(pkgutil.resolve_name(cls.path)).parameters.values():
        if each.kind is each.KEYWORD_ONLY and is_rule:
            continue
        default = None if each.default is each.empty else repr(each.default)
        kind = griffe.ParameterKind[each.kind.name.lower()]
        parameters.append(griffe.Parameter(each.name, kind=kind, default=default))
    if is_rule:
        parameters.append(griffe.Parameter("options", kind=griffe.ParameterKind.var_keyword))
    cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters)))


def derives_from(cls, name):
    return any(base.name == name for base in cls.mro())


def needless_members(cls, public):
    """Special methods, and undocumented members that a public base, the signature or the docstring already lists."""
    listed = {name for base in cls.mro() if base.path in public for name in base.all_members}
    listed |= {parameter.name for parameter in cls.parameters if cls.name not in RETURNED}
    sections = cls.docstring.parse("google", warnings=False) if cls.docstring else ()
    listed |= {each.name for section in sections if section.kind.value == "attributes" for each in section.value}
    for name, member in cls.members.items():
        if name != "__init__" and (name.startswith("__") or (name in listed and not member.has_docstring)):
            yield name
