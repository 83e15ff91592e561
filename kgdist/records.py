"""The rows that users bring and get back."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

MAX_TURNS = 1_000
MAX_FACTS_PER_ENTITY = 100_000

OTHER_NAMES = {"context": "prompt", "response": "completion"}
_TRUTHS = {"": None} | dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)

Name = str | int
Role = Literal["user", "assistant"]
RawName = str | int | float  # spreadsheets and data frames turn ids into numbers, and 12 into 12.0


def _name(value: RawName) -> str:
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def _as_list(value: RawName | list | None) -> list:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None] if None in items else items


def _texts(value: str | list | None) -> list[str]:
    return [text for text in _as_list(value) if text.strip()]


def truth(value: bool | int | float | str | None) -> bool | None:
    """As JSON and spreadsheets spell it. A blank says nothing."""
    spelt = "" if value is None else _name(value).lower()
    if spelt not in _TRUTHS:
        raise ValueError(f"`answerable` must be true or false, and not {value!r}")
    return _TRUTHS[spelt]


def usual_roles(turns: int) -> list[Role]:
    """The sides alternate, and the last turn is the user's."""
    return ["assistant" if (turns - place) % 2 == 0 else "user" for place in range(turns)]


def unusual(roles: list[Role]) -> list[Role] | None:
    return None if roles == usual_roles(len(roles)) else roles


class Origin(Struct, frozen=True, omit_defaults=True):
    """What is known of a retrieved fact beside its text. The first three fields are a `Fact`'s."""

    source: str = ""
    heading: int = 0
    lead: int = 0
    is_entry: bool = False  # of a FAQ, whose answer is quoted whole
    closeness: float | None = None  # to the question, for a dense retriever
    asked_for: dict[str, float] = {}  # the signs that the question is another wording of this entry's


class Conversation(Struct, omit_defaults=True, gc=False):
    """A context, oldest turn first, with what is known of its response and its facts."""

    context: list[str]
    response: str | None = None
    id: Name | None = None
    dialogue_id: str | None = None
    author: str | None = None
    references: list[str] | None = None
    entities: list[str] | None = None  # None leaves them to the linker
    facts: list[str] | None = None  # the row's own, or the retrieved ones once it is grounded
    fact_entities: list[str] | None = None  # whose each fact is, where that is not plain: the model is then told
    gold_facts: list[str] | None = None  # those that the response is known to rest on
    answerable: bool | None = None  # False if the facts hold no answer, so that to decline is right
    origins: list[Origin] | None = None  # of the retrieved facts
    question: str | None = None  # the last turn without its entities' names, if it has any
    system: str | None = None  # an instruction on how to reply
    roles: list[Role] | None = None  # who spoke each turn, unless the sides alternate and the user spoke last

    @property
    def all_references(self) -> list[str]:
        texts = [self.response or "", *(self.references or [])] if self.answerable is not False else []
        return [text for text in dict.fromkeys(texts) if text.strip()]


class RawConversation(Struct, gc=False):
    """A conversation as a file may spell it."""

    context: str | Annotated[list[str | None], Meta(max_length=MAX_TURNS)] | None
    response: str | UnsetType | None = UNSET
    id: RawName | None = None
    dialogue_id: RawName | None = None
    author: RawName | None = None
    references: str | list[str | None] | None = None
    entities: RawName | list[RawName | None] | None = None
    facts: str | Annotated[list[str | None], Meta(max_length=MAX_FACTS_PER_ENTITY)] | None = None
    gold_facts: str | list[str | None] | None = None
    answerable: bool | RawName | None = None
    system: Any = None  # users may keep the name for other ends
    roles: list[Role] | None = None

    def __post_init__(self) -> None:
        truth(self.answerable)
        if self.roles and len(self.roles) != (len(self.context) if isinstance(self.context, list) else 1):
            raise ValueError("`roles` must name one role for each turn of `context`")

    def _roles(self) -> list[Role] | None:
        turns = self.context if isinstance(self.context, list) else [self.context]
        return unusual([role for role, turn in zip(self.roles or (), turns) if turn and not turn.isspace()])

    def clean(self) -> Conversation:
        return Conversation(
            [turn for turn in _as_list(self.context) if turn and not turn.isspace()],
            None if self.response is UNSET else self.response,
            _name(self.id) if isinstance(self.id, float) else self.id,
            None if self.dialogue_id in (None, "") else _name(self.dialogue_id),
            None if self.author is None else _name(self.author),
            None if self.references is None else _as_list(self.references),
            None if self.entities is None else [_name(name) for name in _as_list(self.entities)],
            None if self.facts in (None, "") else _texts(self.facts),
            gold_facts=None if self.gold_facts is None else _texts(self.gold_facts),
            answerable=truth(self.answerable),
            system=(self.system.strip() or None) if isinstance(self.system, str) else None,
            roles=self._roles() if self.roles else None,
        )


class Fact(Struct, frozen=True, omit_defaults=True, gc=False):
    """Any snippet of text about an entity. One whose entity is "" may serve any conversation."""

    entity: str
    text: str
    aliases: tuple[str, ...] = ()
    source: str = ""  # such as `docs/a.md, line 12`
    heading: int = 0  # how many characters at the start of `text` are its headings, or a FAQ entry's first question
    lead: int = 0  # how many after those are a lead-in, without which the rest would mislead
    questions: tuple[str, ...] = ()  # all wordings of a FAQ entry, whose answer is `text[heading:]`


def as_heading(text: str) -> str:
    """With what parts it from the words that follow."""
    return text and text + (" " if text[-1] in ".:?!…。：？！؟" else ": ")


class RawFact(Struct, gc=False):
    """A text, or a question with its answer. Fields that users also keep for other ends may hold anything."""

    text: str | UnsetType | None = UNSET
    entity: RawName | None = None
    aliases: RawName | list[RawName | None] | None = None
    source: Any = None
    url: Any = None
    question: Any = UNSET
    answer: Any = UNSET

    def __post_init__(self) -> None:
        if self.text is UNSET and UNSET in (self.question, self.answer):
            raise ValueError("Object missing required field `text`, or else `question` and `answer`")
        if self.text is UNSET and not all(
            isinstance(one, RawName | None) for one in (*_as_list(self.question), self.answer)
        ):
            raise ValueError("`question` must be a text or a list of texts, and `answer` a text")

    def clean(self, place: str = "") -> Fact:
        """`place` is the source of a row that names none."""
        entity = "" if self.entity is None else _name(self.entity)
        aliases = () if self.aliases is None else tuple(map(_name, _as_list(self.aliases)))
        if self.source or self.url:
            named = (_name(one) for one in (self.source, self.url) if isinstance(one, RawName))
            place = next(filter(None, named), place)
        if self.text is not UNSET:
            return Fact(entity, (self.text or "").strip(), aliases, place)
        questions = tuple(filter(None, (" ".join(str(one).split()) for one in _as_list(self.question))))
        answer = "" if self.answer is None else str(self.answer).strip()
        heading = as_heading(questions[0]) if questions and answer else ""
        return Fact(entity, heading + answer, aliases, place, len(heading), questions=questions)


class Habits(Struct, frozen=True):
    """How the people in some training data put things. All are search terms."""

    cues: tuple[tuple[str, str], ...] = ()  # a question's, with that of the facts that answer it
    idle: tuple[str, ...] = ()  # they stand in questions, and ask for nothing
    talk: tuple[str, ...] = ()  # they stand in responses, and not in their facts


NO_HABITS = Habits()


class Citation(Struct, frozen=True):
    text: str  # the statement of a reply that it backs
    fact: int  # a place in the reply's `facts`
    source: str


class Reply(Struct, kw_only=True, omit_defaults=True):
    """A row of `replies.jsonl`."""

    id: Name
    context: list[str]
    reply: str
    facts: list[str]
    declined: bool = field(default_factory=bool)  # unlike a plain default, it is always written
    citations: list[Citation] = field(default_factory=list)  # likewise
    references: list[str] = []
    entities: list[str] = []
    fact_entities: list[str] = []  # whose each fact is, where the model was told
    cut_short: bool = False  # by the search's limit on its length
    gold_facts: list[str] = []
    answerable: bool | None = None
    system: str | None = None
    roles: list[Role] | None = None


class RawReply(Struct):
    """A reply as another system's file may spell it."""

    reply: str | None
    declined: bool | None = None
    id: RawName | None = None
    context: str | list[str | None] | None = None
    facts: str | list[str | None] | None = None
    references: str | list[str | None] | None = None
    entities: RawName | list[RawName | None] | None = None
    gold_facts: str | list[str | None] | None = None
    answerable: bool | RawName | None = None

    def __post_init__(self) -> None:
        truth(self.answerable)

    def clean(self) -> Reply:
        return Reply(
            id=_name(self.id) if isinstance(self.id, float) else "" if self.id is None else self.id,
            context=_as_list(self.context),
            reply=self.reply or "",
            declined=bool(self.declined),
            facts=_as_list(self.facts or []),
            references=_texts(self.references),
            gold_facts=_texts(self.gold_facts),
            answerable=truth(self.answerable),
            entities=list(map(_name, _as_list(self.entities or []))),
        )
