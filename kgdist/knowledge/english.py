"""The English words by which a turn and a reply are read. For another language, only question marks count."""

import re


def _any_of(words: str) -> str:
    return "|".join(word.replace("_", " ") for word in words.split())


# Words that may stand for each other in a reply.
SYNONYMS = """
phone telephone call contact reach
address located location
cost price priced charge fee
rating rated
wifi wi fi internet wireless
alcohol alcoholic liquor booze
food cuisine dishes
kids child children kid
entry entrance admission
furnished furniture unfurnished
outdoor outside outdoors
bathroom bath
bedroom bed
shipping delivery
noise noisy
"""
# Words that lead from a question to a fact. "Cheap" and "pricey" do, but a reply must say the one that its fact does.
RELATED = """
phone digits ring cell mobile reachable touch talk
address situated street directions
cost pricey expensive inexpensive cheap affordable rent rental pay budget costly free
rating score rank
alcohol drinks beer wine cocktails
food menu meals eat
kids family
pets dog cat animals
entry enter ticket
laundry washer dryer washing
outdoor patio terrace
vegetarian veggie vegan
music band songs
specialty specialize specialise speciality specialist
open hours close
shipping deliver postage
repair fix mend
return refund
"""
# These are a question's matter only if it has no other: "vegetarian food", "the fax number".
VAGUE = "number food room night day items premises service"
# What a question that has no other content asks for.
ASKED_BY = {"where": "address", "how much": "cost", "when": "open", "what time": "open"}

# They frame a question, and say nothing of its matter.
ASKING = """
what's whats where's how's who's that's there's they're i'm i'd i'll i've let's would could may might shall must
please kindly tell give know get find provide check see let say share show confirm verify like want need wonder
wondering curious looking ask question also else well anything something whether either actually exactly exact really
maybe perhaps possibly possible chance happen able yes yeah okay ok oh hmm sure right correct fine thanks thank sorry hi
hello hey sounds cool perfect great good nice decent strong high low big large lot much many one kind type sort way info
information details detail place places restaurant hotel property apartment house salon office doctor dentist therapist
clinic attraction venue establishment spot business shop store guys available offer serve sell allow permit accept
welcome bring take come go use play perform make include stay eat friendly average user customer total full fully direct
line inside first already still usually considered known suitable options facilities services policy machine listed
live range overall seem nightly residence main via grateful
"""
# A reply may use them without any fact behind it: to be polite, to act, or to say who holds a view.
TALKING = """
a according accordingly afraid agree ahead almost alright although another apologies apologize appear appointment assist
based believe book booking bye can't care cancel change claim comment complain complete congratulations consider couple
course date day depend describe diner disagree done enjoy everyone except experience fail feel felt five four found fun
general generally glad goodbye guest hand happy help hope however indicate left love luck made majority mention mixed
morning afternoon evening night am pm neither next note nothing opinion others overall particular past patron people
person pleasant pleasure praise previous problem quite rather read receive regard report request reservation reserve
rest review reviewer said schedule search seem set several shortly since soon specifically split state success
successful successfully table think third though thought three time today tomorrow trip try two unable unanimous
unfortunately visit visitor went whereas wish wonderful work worry
"""
CALENDAR = """
january february march april may june july august september october november december
monday tuesday wednesday thursday friday saturday sunday
"""
NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]

COURTESIES = {
    "goodbye": re.compile(
        r"\b(?:(?:good)?bye+|good night|see (?:you|ya)|take care|(?:that'?s|that is|that(?:'ll| will| would) be) "
        r"(?:all|it|everything)|nothing (?:else|more)"
        r"|have an? \w+ (?:day|one|night|evening|weekend)|i'?m (?:all set|done))\b"
    ),
    "thanks": re.compile(r"\b(?:thanks?|thanku|thankyou|thx|thnx|ty|cheers|appreciated?|grateful)\b"),
    "greeting": re.compile(
        r"\b(?:hi+|hel+o+|hey+|hiya|howdy|greetings|good (?:morning|afternoon|evening|day)|how are you|how'?s it going"
        r"|what'?s up|nice to meet you)\b"
    ),
}
POLITE = """
awesome brilliant bunch cheers excellent fantastic friend help helpful helped later lovely madam million nope sir super
today ton useful going meet weekend assistance pleasure problem glad happy enjoy day visit trip meal worries anytime
"""

_WH = _any_of("what what's whats where where's when who who's whom whose which why how how's")
_AUXILIARY = _any_of("is are was were do does did can could will would should has have may isn't aren't doesn't don't")
_ORDER = _any_of("tell give show list explain describe write translate name define find check provide get send")
ASKS = re.compile(
    rf"(?:^|[,;.!] |\b(?:and|also|please|but|so|then|okay|ok|yes|first) )(?:(?:{_WH})\b(?! an? )|(?:{_ORDER})\b"
    rf"|(?:{_AUXILIARY}) (?:i|you|u|we|it|they|he|she|there|the|this|that|their)\b)|^(?:is|are|was|does|did|can|has) "
    r"|\b(?:need|want|like|love|require)(?: \w+)? (?:to (?:know|find out|learn|get)|their|its|his|her|info\w*)\b"
    r"|\b(?:need|want|like|require) (?:an?|the) (?:\w+ )?(?:address|number|price|cost|rating|hours|location)\b"
    r"|\b(?:wondering|curious (?:if|whether|about)|let me know)\b|\b(?:number|address)\W+please\b"
)
# Questions that no fact could answer: a request to act, or a question to the speaker.
CHATS = re.compile(
    r"(?:^|\b(?:you|please|to|and|also|i|we|let's) )(?:please |also |help me )?"
    r"(?:book|reserve|schedule|arrange|(?:make|get|set up) (?:me )?(?:an?|the|it) ?(?:reservation|appointment|booking|"
    r"table|for|at))\b"
    r"|\b(?:can|could|would|let's)(?: you| we| i)?(?: please)? (?:try|change|move|switch|make (?:it|that))\b"
    r"|\b(?:(?:do|did|don't|would) (?:you|u) (?:\w+ )?(?:like|love|enjoy|think|prefer|believe|agree|watch|follow|play"
    r"|listen|read|remember|feel)|(?:did|were|have) (?:you|u) (?!got|any|an? )|do you\W*$"
    r"|would you (?!please|tell|check|know|happen|be |give|provide|let|mind|say|recommend|find|confirm|have)"
    r"|(?:are|r) (?:you|u) (?:an? |into |familiar|interested|real\b|there\b)|your (?:favou?rite|opinion|thoughts|name)"
    r"|(?:how|what) about (?:you|yourself)|who are you|isn'?t (?:it|that)|can you (?:believe|imagine)|and you)"
)
# What follows says why a thing is asked for.
PURPOSE = re.compile(r"\b(?:for (?:my|our|me|us)|in ?case|so that|so i|because)\b.*", re.IGNORECASE)
NODS = re.compile(r"\W*(?:(?:ok|okay|alright|great|cool|nice|fine|perfect|good|i see|got it|understood)\W*){1,3}")
# A clause with one of these asks for it, whatever else it says.
PLAIN_ASKS = re.compile(r"\b(?:(?:tele)?phone|contact) (?:number|info)|\b(?:their|its|street) address|\btheir number")
AGREES = re.compile(
    r"\W*(?:(?:ok|okay),? )?(?:ye\w+|yup|correct|right|true|sure|exactly|that(?:'s| is) (?:it|right|correct))\b"
)
# What tells a remark from the keywords of a search.
SPEAKS = re.compile(r"\b(?:i|i'\w+|me|my|we|our|you|your|it|it's|that's|this|they|he|she)\b|(?:\S+ ){4}\S*[.!]$")
POINTS_BACK = re.compile(
    r"\b(?:it|its|it's|that|they|them|their|theirs|these|those|this|he|she|him|his|her|ones?)\b|\bthere\W*$"
    r"|^\W*(?:and|but|also|what about|how about|what if|what else)\b"
)
SEARCHES = re.compile(
    r"\b(?:which|any|anywhere|somewhere|find|recommend\w*|suggest\w*|looking|who|where can|is there an?|are there)\b"
)
LAST_OBJECT = re.compile(r"\b(?:at|near|to|of|find|is|does|about) [@#]?(\w+)(?: (?:open|close))?\W*$")
NEGATES = re.compile(r"\b(?:not?(?! only| just)|never|none|without|cannot|unfurnished)\b|n't\b")
YES_OR_NO = re.compile(r"\W*(?:(yes|yeah|yep|indeed)|no|nope)\b(?! \w)")

# Where a question names what it is about. The name may be in lower case only where nothing else would fit.
_CAPITALISED = r"[A-Z][\w'’-]*(?:(?: (?:of|the|de|la|&))? [A-Z][\w'’-]*){0,7}"
_NO_NAME = _any_of(
    "a an the this that these those their its my your his her our it they he she you i we them him there"
)
_LOWER = rf"(?!(?:{_NO_NAME}|anyone|anybody|any|either|each|both)\b)[a-z][\w'’-]*(?: [a-z][\w'’-]*){{0,2}}?"
NAMES = re.compile(
    rf"\b(?i:of|at|about|for|does|is|has|called|try|call|contact|reach|know if|whether) (?:the )?({_CAPITALISED})"
    rf"|(?<=[a-z] )({_CAPITALISED})(?<=['’]s)\b"
    rf"|\b(?:number|address|rating|hours|location) (?:of|for) ({_LOWER})\W*$"
    rf"|^({_CAPITALISED}|{_LOWER}) (?:phone number|address)(?: please)?\W*$"
    rf"|\b(?i:does) ({_LOWER}) (?:have|offer|serve|provide|allow)\b"
)

# For the spoilt replies that a checker trains on.
OPENING_ANSWER = re.compile(r"(yes|no)([,.!] ?)", re.IGNORECASE)
AUXILIARY = re.compile(r"\b(?:is|are|was|were|do|does|did|can|will|would|should)\b")
DENIAL = re.compile(r" (?:not|never)\b|(?<=[sed])n['’]t\b")
DISAGREEMENT = re.compile(
    r"\b(?:mixed|split|divided|but|however|although|though|while|half|others|disagreed?)\b", re.IGNORECASE
)
SPLITS = (
    "The reviews are split. Some say {}, while others disagree.",
    "Opinions are mixed: {}, but others thought otherwise.",
    "The reviews are mixed, {}.",
    "Half say {}, and the other half do not.",
    "While {}, one of them did not think so.",
)
_OPPOSED = """good bad, great terrible, excellent poor, clean dirty, quiet noisy, friendly rude, fast slow, large small,
    spacious cramped, cheap expensive, comfortable uncomfortable, nice awful, delicious bland, positive negative,
    loved hated, liked disliked, happy unhappy, pleased disappointed, high low, best worst, before after, more less"""
OPPOSITES = {one: other for pair in map(str.split, _OPPOSED.split(",")) for one, other in (pair, pair[::-1])}
HAS_OPPOSITE = re.compile(rf"\b(?:{'|'.join(OPPOSITES)})\b")
