"""The chat template that a backbone is trained on and exported with: its own, behind a prelude that adds the facts.

Most templates ignore `documents`, and all let a user's text pass for their own marks. The prelude mends both, and is
part of the template, so any runtime builds the prompt that kgdist does. A backbone without a template gets a plain one.
"""

import contextlib
import datetime
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from kgdist.data.backbone_tokenizer import BackboneTokenizer

Message = dict[str, str]

_DAY = datetime.date(2024, 7, 26)  # for templates that tell the date; a prompt must not change from day to day
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARKUP = re.compile(r"<+[^\s<>]+>+|\[/?[A-Z_]+\]")
_SHARED_START = re.compile(r"<\||\D{2,}|.+")  # of a whole series of special tokens
_PLAIN_LABELS = ("instruction", "about", "fact", "earlier", "question", "answer")
_SYSTEM, _USER, _REPLY, _FACT = (f"The {word} goes here" for word in ("system", "user", "reply", "fact"))

_TEXTS = r"""
{%- macro kgdist_text(text) -%}{{- text | trim @replacements -}}{%- endmacro -%}
{%- set kgdist = namespace(system='', turns=[], documents=[], title='', opens=add_generation_prompt) -%}
{%- for message in messages -%}
    {%- if message.content is string and message.role in ['system', 'developer'] -%}
        {%- set kgdist.system = kgdist.system + kgdist_text(message.content) + '\n\n' -%}
    {%- elif message.content is string and kgdist_text(message.content) != message.content -%}
        {%- set kgdist.turns = kgdist.turns + [{'role': message.role, 'content': kgdist_text(message.content)}] -%}
    {%- else -%}
        {%- set kgdist.turns = kgdist.turns + [message] -%}
    {%- endif -%}
{%- endfor -%}
{%- for document in documents or [] -%}
    {%- set own = {'title': kgdist_text(document.title or ''), 'text': kgdist_text(document.text)} -%}
    {%- set kgdist.documents = kgdist.documents + [own] -%}
{%- endfor -%}
"""
_PLAIN = r"""
{%- set question = ' question: ' + kgdist.turns[-1].content -%}
{{- @before -}}
{%- if kgdist.system -%}{{- ' instruction: ' + kgdist.system | trim -}}{%- endif -%}
{%- if kgdist.documents -%}{{- question -}}{%- endif -%}
{%- set titles = namespace(told=[]) -%}
{%- for first in [{'title': ''}] + kgdist.documents -%}
    {%- if first.title not in titles.told -%}
        {%- set titles.told = titles.told + [first.title] -%}
        {%- if first.title -%}{{- ' about: ' + first.title -}}{%- endif -%}
        {%- for document in kgdist.documents -%}
            {%- if document.title == first.title -%}{{- ' fact: ' + document.text -}}{%- endif -%}
        {%- endfor -%}
    {%- endif -%}
{%- endfor -%}
{%- for turn in kgdist.turns[:-1] -%}{{- ' earlier: ' + turn.content -}}{%- endfor -%}
{{- question + ' answer:' -}}
"""
_OWN_DOCUMENTS = """
{%- if documents -%}{%- set documents = kgdist.documents -%}{%- endif -%}
"""
_FACTS_IN_THE_SYSTEM_MESSAGE = r"""
{%- if documents or @always -%}
    {%- set kgdist.system = kgdist.system + @instruction + ('\nFacts:' if documents else '\nFacts: none') -%}
{%- endif -%}
{%- for document in kgdist.documents -%}
    {%- if document.title != kgdist.title -%}
        {%- set heading = ('About ' + document.title | replace('\n', ' ')) if document.title else 'In general' -%}
        {%- set kgdist.system = kgdist.system + '\n' + heading + ':' -%}
        {%- set kgdist.title = document.title -%}
    {%- endif -%}
    {%- set kgdist.system = kgdist.system + '\n- ' + document.text | replace('\n', '\n  ') -%}
{%- endfor -%}
"""
_ALTERNATION = r"""
{%- set sides = namespace(turns=[{'role': 'user', 'content': ''}]) -%}
{%- for turn in kgdist.turns -%}
    {%- if turn.role == sides.turns[-1].role and turn.content is string -%}
        {%- set both = (sides.turns[-1].content + '\n\n' + turn.content) | trim -%}
        {%- set sides.turns = sides.turns[:-1] + [{'role': turn.role, 'content': both}] -%}
    {%- else -%}
        {%- set sides.turns = sides.turns + [turn] -%}
    {%- endif -%}
{%- endfor -%}
{%- set kgdist.turns = sides.turns -%}
"""
_SYSTEM_APART = """
{%- set messages = ([{'role': 'system', 'content': kgdist.system | trim}] if kgdist.system else []) + kgdist.turns -%}
"""
_SYSTEM_IN_THE_FIRST_TURN = r"""
{%- set opening = (kgdist.system | trim + '\n\n' + kgdist.turns[0].content) | trim -%}
{%- set messages = [{'role': 'user', 'content': opening}] + kgdist.turns[1:] -%}
"""
_NO_THINKING = "{%- set enable_thinking = false -%}\n"
_NO_OPENING = "{%- set add_generation_prompt = false -%}\n"
_OPENING = "{%- if kgdist.opens -%}{{- @opening -}}{%- endif -%}"


@dataclass(frozen=True)
class Template:
    text: str
    marks: dict[str, str]  # what it replaces in users' texts
    spaced: bool  # whether a reply begins with a space
    closing: str = ""  # what follows a reply


def render(
    template: str, names: Mapping[str, str], messages: Sequence[Message], documents: Sequence[Message], opens: bool
) -> str:
    """As `apply_chat_template` does. `names` are those of the special tokens, such as `bos_token`."""
    arguments: dict = {"documents": list(documents) or None, "add_generation_prompt": opens, **names}
    return render_jinja_template([list(messages)], chat_template=template, **arguments)[0][0]


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _filled(part: str, **values: object) -> str:
    return re.sub(r"@(\w+)", lambda name: _literal(values[name[1]]), part)


def _broken(tokens: Collection[str]) -> dict[str, str]:
    """A space makes each of them ordinary text."""
    starts = {start[0] for token in tokens if len(token.strip()) > 1 and (start := _SHARED_START.match(token))}
    return {start: f"{start[0]} {start[1:]}" for start in sorted(starts)}


def _texts(marks: Mapping[str, str]) -> str:
    replacements = (f"| replace({_literal(mark)}, {_literal(harmless)})" for mark, harmless in marks.items())
    return _TEXTS.lstrip().replace("@replacements", " ".join(replacements))


def plain_template(specials: Collection[str], before: str) -> Template:
    """`before` are the special tokens that open a text."""
    marks = _broken(specials) | {f"{label}:": f"{label} -" for label in _PLAIN_LABELS}
    return Template(_texts(marks) + _filled(_PLAIN, before=before), marks, spaced=True)


def template_of(tokenizer: BackboneTokenizer, is_causal: bool) -> str:
    """An encoder's plain prompt ends as its other texts do."""
    stored = tokenizer.stored
    after = "" if is_causal or stored.own_template else "".join(map(tokenizer.backbone_token, stored.after))
    return stored.template + (f"{{{{- {_literal(after)} -}}}}" if after else "")


def chat_template(
    own: str, names: Mapping[str, str], specials: Collection[str], added: Collection[str], decline: str
) -> Template | None:
    """None if the backbone's `own` does not write a reply behind its prompt. What it can do is found by trying."""
    own = _CLOCK.sub(lambda call: _literal(_DAY.strftime(call[2])), own)
    own = _NO_THINKING * ("enable_thinking" in own) + own

    def tried(*roles: str, documents: Sequence[Message] = (), opens: bool = False) -> str:
        said = {"system": _SYSTEM, "user": _USER, "assistant": _REPLY}
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            return render(own, names, [{"role": role, "content": said[role]} for role in roles], documents, opens)
        return ""

    before, found, closing = tried("user", "assistant").partition(_REPLY)
    prompt, asked, instructed = before.rstrip(" "), tried("user"), tried("system", "user")
    opens_itself = tried("user", opens=True).rstrip(" ") == prompt
    if not (found and _USER in prompt and (opens_itself or (asked and prompt.startswith(asked)))):
        return None
    used = [token for token in added if token in own]
    marks = _broken({*specials, *used, *_MARKUP.findall(before + closing + instructed)})
    # Only a mark, which no user can write, sets a system message apart from what the user says.
    is_apart = any(mark in instructed.partition(_SYSTEM)[2].partition(_USER)[0] for mark in marks)
    parts = [_texts(marks)]
    if _FACT in tried("user", documents=[{"title": "", "text": _FACT}], opens=True):
        parts.append(_OWN_DOCUMENTS)
    else:
        instruction = f"Answer from these facts only. If they do not hold the answer, say: {decline}"
        parts.append(
            _filled(_FACTS_IN_THE_SYSTEM_MESSAGE, always=bool(decline) and not is_apart, instruction=instruction)
        )
    if not (is_apart and tried("assistant", "user", "user")):
        parts.append(_ALTERNATION)
    parts.append(_SYSTEM_APART if is_apart else _SYSTEM_IN_THE_FIRST_TURN)
    if opens_itself:
        spaced = before != tried("user", opens=True) and before != prompt
        return Template("".join([*parts, own]), marks, spaced, closing)
    # A reasoning model's prompt leaves its thoughts open, and a finished reply shows how they are closed.
    parts += [_NO_OPENING, own.removesuffix("\n"), _filled(_OPENING, opening=prompt.removeprefix(asked))]
    return Template("".join(parts), marks, before != prompt, closing)
