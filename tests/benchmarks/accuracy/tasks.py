"""Small tasks whose answers a program can check. The tasks and their answers are model-written.

REPORTED is what the manual quotes. TUNING has other tools, types and words, and is for trying out changes.
A tool's facts cannot be guessed, so a right answer shows that it was called with the right arguments.
"""

import datetime
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, Field


@dataclass
class Task:
    kind: str
    prompt: str
    expected: Any
    """The fields of a typed answer, or words that a text answer must hold."""
    tools: tuple = ()
    output_type: Any = None

    def is_right(self, answer):
        if self.output_type is None:
            return self.expected.lower() in str(answer).lower().replace(",", "")
        return isinstance(answer, self.output_type) and plain(answer.model_dump(mode="json")) == plain(self.expected)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain(each) for each in value]
    return value.strip().lower() if isinstance(value, str) else value


def look_up(facts, key):
    return facts.get(str(key).strip().lower(), "Not found.")


DEGREES = {"lisbon": 31, "tromso": -7, "cairo": 38, "lima": 17}
UNITS = {"a-17": 412, "b-203": 58, "c-9": 1307, "d-44": 96}
CARRIERS = {"10442": "Bring", "77810": "Yodel", "30561": "Hermes", "58127": "Purolator"}
EXTENSIONS = {"maria": 4471, "tom": 2958, "aiko": 7136, "omar": 6024}
FARES = {("bergen", "oslo"): 739, ("rome", "milan"): 64, ("lyon", "paris"): 83, ("porto", "faro"): 47}


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return f"{look_up(DEGREES, city)} degrees"


def get_stock(sku: str) -> str:
    """Get the number of units in stock for a product code."""
    return f"{look_up(UNITS, sku)} units"


def get_carrier(order_id: str) -> str:
    """Find which carrier is delivering an order."""
    return look_up(CARRIERS, order_id)


def get_extension(name: str) -> str:
    """Find an employee's phone extension."""
    return str(look_up(EXTENSIONS, name))


class Trip(BaseModel):
    origin: str
    destination: str


def get_fare(trip: Trip) -> str:
    """Get the train fare for a trip."""
    return f"{FARES.get((trip.origin.lower(), trip.destination.lower()), 'Unknown')} euros"


class Temperature(BaseModel):
    degrees: int


class Stock(BaseModel):
    sku: str
    units: int


class Delivery(BaseModel):
    carrier: str


class Extension(BaseModel):
    name: str
    extension: int


class Fare(BaseModel):
    euros: int


class Person(BaseModel):
    name: str
    age: int
    city: str


class Mood(str, Enum):
    positive = "positive"
    negative = "negative"


class Review(BaseModel):
    sentiment: Mood = Field(description="Whether the customer liked it")
    stars: int


class Address(BaseModel):
    city: str
    country: str


class Company(BaseModel):
    name: str
    address: Address


class Shopping(BaseModel):
    items: list[str] = Field(description="The things to buy")


class Invoice(BaseModel):
    number: int
    total: float
    due: datetime.date


def asked(tools, output_type, rows):
    """Each question once for a text answer, and once for a typed one."""
    for prompt, words, fields in rows:
        yield Task("tool", prompt, str(words), tools)
        yield Task("tool, typed", prompt, fields, tools, output_type)


def extracted(output_type, opening, rows):
    for text, *values in rows:
        yield Task(
            "extraction",
            f"{opening}: {text}",
            dict(zip(output_type.model_fields, values, strict=True)),
            (),
            output_type,
        )


REPORTED = [
    *asked(
        (get_temperature,),
        Temperature,
        [(f"What is the temperature in {city.title()}?", n, {"degrees": n}) for city, n in DEGREES.items()],
    ),
    *asked(
        (get_stock,),
        Stock,
        [(f"How many units of {sku.upper()} are in stock?", n, {"sku": sku, "units": n}) for sku, n in UNITS.items()],
    ),
    *asked(
        (get_carrier,),
        Delivery,
        [(f"Which carrier has order {order}?", name, {"carrier": name}) for order, name in CARRIERS.items()],
    ),
    *asked(
        (get_temperature, get_extension, get_stock),
        Extension,
        [(f"What is {name.title()}'s extension?", n, {"name": name, "extension": n}) for name, n in EXTENSIONS.items()],
    ),
    *asked(
        (get_fare,),
        Fare,
        [(f"What is the fare from {a.title()} to {b.title()}?", n, {"euros": n}) for (a, b), n in FARES.items()],
    ),
    *extracted(
        Person,
        "Extract the person",
        [
            ("Ingrid is 34 and lives in Bergen.", "Ingrid", 34, "Bergen"),
            ("At 61, Pablo has just moved to Seville.", "Pablo", 61, "Seville"),
            ("Our new colleague in Osaka, Yuki, turned 28 today.", "Yuki", 28, "Osaka"),
            ("Name: Amara. Home town: Lagos. Age: 45.", "Amara", 45, "Lagos"),
        ],
    ),
    *extracted(
        Review,
        "Read this review",
        [
            ("Wonderful kettle, I love it. 5 stars.", "positive", 5),
            ("It broke on the first day. Terrible. 1 star.", "negative", 1),
            ("I give it 4 stars, a very good lamp.", "positive", 4),
            ("Slow, noisy and rude staff, so 2 stars.", "negative", 2),
        ],
    ),
    *extracted(
        Company,
        "Extract the company",
        [
            ("Nordfisk is based in Bodo, Norway.", "Nordfisk", {"city": "Bodo", "country": "Norway"}),
            ("From Turin in Italy, Velotto sells bicycles.", "Velotto", {"city": "Turin", "country": "Italy"}),
            ("Kenya's Jualight has its office in Nairobi.", "Jualight", {"city": "Nairobi", "country": "Kenya"}),
            ("Mapleworks, Toronto, Canada.", "Mapleworks", {"city": "Toronto", "country": "Canada"}),
        ],
    ),
    *extracted(
        Shopping,
        "Make a shopping list",
        [
            ("We need milk, eggs and bread.", ["milk", "eggs", "bread"]),
            ("Please buy rice and beans.", ["rice", "beans"]),
            ("Get soap, then tea, then lemons.", ["soap", "tea", "lemons"]),
            ("We are out of coffee.", ["coffee"]),
        ],
    ),
    *extracted(
        Invoice,
        "Extract the invoice",
        [
            ("Invoice 881 for $120.50 is due on 2026-03-01.", 881, 120.5, "2026-03-01"),
            ("Please pay 75 dollars by 2026-11-15 for invoice 42.", 42, 75, "2026-11-15"),
            ("Invoice no. 3090, total 19.99, due 4 July 2026.", 3090, 19.99, "2026-07-04"),
            ("Due 2027-01-31: invoice 517, amount 640.", 517, 640, "2027-01-31"),
        ],
    ),
]

BALANCES = {"k77": 5214, "m12": 389}
GATES = {"sk405": "F27", "ba92": "C14"}
PAGES = {"dune": 617, "ulysses": 933}
RATES = {("usd", "nok"): 11, ("eur", "jpy"): 173}


def get_balance(account: str) -> str:
    """Get the balance of an account."""
    return f"{look_up(BALANCES, account)} dollars"


def find_gate(flight: str) -> str:
    """Find the gate of a flight."""
    return look_up(GATES, flight)


def count_pages(title: str) -> str:
    """Count the pages of a book."""
    return str(look_up(PAGES, title))


class Pair(BaseModel):
    source: str
    target: str


def get_rate(pair: Pair) -> str:
    """Get the exchange rate for a pair of currencies."""
    return str(RATES.get((pair.source.lower(), pair.target.lower()), "Unknown"))


class Balance(BaseModel):
    dollars: int


class Gate(BaseModel):
    flight: str
    gate: str


class Book(BaseModel):
    title: str
    pages: int


class Rate(BaseModel):
    rate: int


class Car(BaseModel):
    make: str
    year: int
    colour: str


class Ticket(BaseModel):
    topic: Literal["billing", "login"] = Field(description="What the trouble is about")
    customer: str


class Guests(BaseModel):
    names: list[str]


class Owner(BaseModel):
    name: str


class Pet(BaseModel):
    species: str
    owner: Owner


TUNING = [
    *asked(
        (get_balance,),
        Balance,
        [(f"What is the balance of account {key.upper()}?", n, {"dollars": n}) for key, n in BALANCES.items()],
    ),
    *asked(
        (find_gate,),
        Gate,
        [
            (f"Which gate does flight {key.upper()} leave from?", g, {"flight": key, "gate": g})
            for key, g in GATES.items()
        ],
    ),
    *asked(
        (find_gate, count_pages),
        Book,
        [(f"How many pages does {key.title()} have?", n, {"title": key, "pages": n}) for key, n in PAGES.items()],
    ),
    *asked(
        (get_rate,),
        Rate,
        [(f"What is the rate from {a.upper()} to {b.upper()}?", n, {"rate": n}) for (a, b), n in RATES.items()],
    ),
    *extracted(
        Car,
        "Describe the car",
        [("A red Volvo from 2014.", "Volvo", 2014, "red"), ("Her 1998 Fiat is green.", "Fiat", 1998, "green")],
    ),
    *extracted(
        Ticket,
        "File this message",
        [("I was charged twice. Regards, Lena", "billing", "Lena"), ("Raj here, I cannot log in.", "login", "Raj")],
    ),
    *extracted(Guests, "List the guests", [("Ann and Bo are coming.", ["Ann", "Bo"]), ("Only Eve came.", ["Eve"])]),
    *extracted(
        Pet,
        "Describe the pet",
        [("Sam has a cat.", "cat", {"name": "Sam"}), ("The dog belongs to Nina.", "dog", {"name": "Nina"})],
    ),
]
