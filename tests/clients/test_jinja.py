"""Small templates give what they give in transformers, or fail where they fail there.

A failure there must be a 400 here. Any other prompt would be one that the model was never trained on.
"""

import datetime
import itertools
import json
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jinja2
import pytest
import transformers
from conftest import FIXTURES, serving

MODEL = FIXTURES / "families" / "qwen3"
TODAY = datetime.datetime(2031, 2, 3)
# The messages have no text, since the server refuses a template that leaves any out.
MESSAGES = [{"role": "system", "content": ""}, {"role": "user", "content": " ", "name": "Ann"}]
# These come with the request, so neither engine can fold them while it compiles. `missing` is never defined.
VARIABLES: dict[str, Any] = {
    "null": None,
    "yes": True,
    "no": False,
    "zero": 0,
    "three": 3,
    "half": 2.5,
    "whole": 2.0,
    "tiny": 1e-7,
    "huge": 1e22,
    "blank": "",
    "word": "héllo wörld",
    "padded": " \n a b\t\n",
    "quoted": 'it\'s "<b>" & \\',
    "odd_spaces": "\x1c\x85\xa0a\x1fb\u2003\u200b\u3000\x1f",
    "breaks": "a\n\nb\r\nc\rd\x0ce\u2028f\n",
    "unprintable": "\x00\x1b\x7f\x85\xa0\xad\u200b\u200d\u2028\ufeff\ue000é日😀",
    "csv": "a,b,,c",
    "nothing": [],
    "numbers": [3, 1, 2],
    "words": ["b", "A", "a", "C"],
    "mixed": [None, True, 1, 2.0, 1e-7, "it's", ["é"], {"k": None}],
    "bare": {},
    "table": {"b": 1, "C": None, "a": "x"},
    "schema": {"type": "array", "items": {"type": "string"}},
    "rows": [{"role": "user", "n": 2}, {"role": "tool", "n": 1, "id": None}, {"role": "user", "n": 1, "id": "x"}],
}
KINDS = ["missing", "null", "yes", "zero", "three", "half", "whole", "blank", "word"]
KINDS += ["nothing", "numbers", "bare", "table"]


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


def printed(text: str, values: list[str] | None = None) -> list[str]:
    """Returns a template for each expression in `text`. With `values`, each of them takes the place of `@` in turn."""
    expressions = [part for line in lines(text) for part in line.split("  ;  ")]
    return [f"{{{{ {each.replace('@', value)} }}}}" for each, value in itertools.product(expressions, values or ["@"])]


CASES = {
    "type tests": printed(
        """
        @ is defined  ;  @ is undefined  ;  @ is none  ;  @ is boolean  ;  @ is true  ;  @ is false
        @ is string  ;  @ is mapping  ;  @ is iterable  ;  @ is sequence  ;  @ is callable
        @ is number  ;  @ is integer  ;  @ is float  ;  @ is sameas true  ;  @ is sameas false  ;  @ is sameas none
        """,
        [*KINDS, "(1, 2)", "range(2)", "numbers[1:]", "(numbers + [1])"],
    ),
    "other tests": printed(
        """
        three is odd  ;  three is even  ;  three is divisibleby 3  ;  three is eq 3  ;  three is ne(3)  ;  three is gt 2
        three is in numbers  ;  word is lower  ;  word is upper  ;  three is not string  ;  not three is string
        strftime_now is defined  ;  strftime_now is callable  ;  tools is none  ;  documents is none
        tools is iterable and tools|length > 0  ;  'trim' is filter  ;  'odd' is test
        table.items() is iterable  ;  table.items() is mapping
        """
    ),
    "truth": printed("not @  ;  @ or 'else'  ;  @ and 'then'  ;  'then' if @  ;  ('then' if @) is defined", KINDS),
    "printing": printed(
        "@  ;  @|string  ;  [@]  ;  [@]|join  ;  '{}'.format(@)  ;  '%s'|format(@)",
        [*KINDS, "tiny", "huge", "quoted", "unprintable", "mixed", "(1,)", "0.0001", "1e15", "1e16", "-0.0"],
    ),
    "concatenation": printed("'a' ~ @", [*KINDS, "quoted", "words", "rows", "tiny", "huge", "1e-7", "mixed"]),
    "ranges and views": printed(
        """
        @  ;  [@]  ;  'a' ~ @  ;  @|list  ;  @|length  ;  @|first  ;  @|last  ;  @|reverse|list  ;  @|tojson  ;  not @
        @[1]  ;  @[1:]  ;  @[::-2]  ;  @ + [1]  ;  @ == @|list  ;  @ == @  ;  1 in @  ;  @ is sequence  ;  @ is callable
        """,
        ["range(3)", "range(9, 0, -2)", "range(0)", "table.items()", "table.keys()", "table.values()"],
    )
    + printed("{1: ()}  ;  range(whole)  ;  range(1, 5).stop  ;  table.keys() == dict(table|dictsort).keys()"),
    "generators": printed(
        """
        not @  ;  @|list  ;  @|length  ;  @|first  ;  @|last  ;  @|reverse|list  ;  @|tojson  ;  @[0]  ;  @[1:]
        @ + [1]  ;  @ == []  ;  @ == @  ;  'A' in @  ;  @ is iterable  ;  @ is sequence  ;  @ is callable
        """,
        ["(nothing|select)", "(words|map('upper'))", "(words|unique)", "(bare|items)", "(words|reverse)"],
    )
    + lines(
        """
        {% set g = numbers|select %}{{ g|first }}{{ g|list }}{{ g|list }}
        {% set g = numbers|select %}{% for x in g %}{{ x }}{% break %}{% endfor %}{{ g|list }}
        {% set a, b = [1, 2]|map('string') %}{{ b }}{{ a }}
        """
    ),
    "comparisons and slices of each kind": printed(
        """
        @ > 0  ;  @ <= 'h'  ;  @ >= [3]  ;  @ < @  ;  @ is gt 0  ;  0 < @ < 3  ;  @ in word  ;  @ not in table
        @ is in word  ;  @[1:]  ;  numbers[@:]  ;  @ % 2  ;  7 % @  ;  @|sort  ;  @|unique|list
        """,
        [*KINDS, "(1, 2)"],
    ),
    "precedence": printed(
        """
        (1 + three) * 2  ;  1 - (three - 1)  ;  1 - three + 1  ;  1 + three * 2 % 4  ;  -(three + 1)  ;  --three
        2 ** (1 + 1) ** 3  ;  2 ** (three ** 2)  ;  -(three|abs)  ;  (not zero) + 1  ;  not (yes and no)
        (yes or no) and no  ;  (no == no) == 0  ;  (three > 1) == yes  ;  not 1 < three < 2  ;  (1 < three < 5) ~ ''
        0 < (1 < three < 5) < 2  ;  5 < three < missing.a  ;  1 in numbers not in [[]]  ;  (word + 'a')[1:].upper()
        (1 if yes else 2) if no else 3  ;  (1 if no else 2) + 1  ;  (words|last).lower()  ;  [1, 'a'] < [1, 2]
        """
    )
    + ["{{ " + " + ".join(["word"] * 100) + " }}"],
    "percent formats": printed(
        """
        '%s' % @  ;  '%r|%a' % (@, @)  ;  '%d' % @  ;  '%#x' % @  ;  '%.1f' % @  ;  '%c' % @  ;  'a' % @  ;  '%(a)s' % @
        """,
        [*KINDS, "(1, 2)"],
    )
    + printed(
        """
        '%e|%.0e|%#.0E|%g|%.3g|%#G|%F' % ((@,) * 7)  ;  '%+08.2f|%-8.0f|% d|%5.3d|%-05d|%ld' % ((@,) * 6)
        """,
        ["half", "-half", "tiny", "huge", "zero", "-0.0", "1234567", "0.0001", "999.5"],
    )
    + printed(
        """
        '%5s|%-5s|%.2s|%05s' % ('é', 'a', word, 1)  ;  '%*d|%*d|%.*f' % (4, 1, -4, 1, 2, half)  ;  '%d%%' % three
        '%#o|%#06X|%x' % (8, 255, -255)  ;  '%c%c' % ('é', 233)  ;  '%(b)03d %(a)r' % table  ;  '%s %(a)s' % table
        '%(a)s %s' % table  ;  '%s %s' % (1,)  ;  '%' % ()  ;  '%z' % 1  ;  'a' % ()  ;  '%s'|format(1, a=2)
        """
    ),
    "brace formats": printed(
        """
        '{!r} {!s:>4} {!a}'.format(@, @, @)  ;  '{:*^8}'.format(@)  ;  '{:05}'.format(@)  ;  '{:+,}'.format(@)
        '{:.3}'.format(@)  ;  '{:d}'.format(@)  ;  '{:#010_b}'.format(@)  ;  '{:012,.1f}'.format(@)
        '{0:.1%} {0:e} {0:g}'.format(@)  ;  '{:=6}'.format(@)
        """,
        ["missing", "null", "yes", "-1234", "whole", "100.0", "tiny", "huge", "word", "mixed"],
    )
    + printed(
        """
        '{:{}.{}f}'.format(half, 6, 2)  ;  '{t.a}{n[1]}{t[z]}'.format(t=table, n=numbers)  ;  '{a}'.format_map(table)
        '{:3c}'.format(233)  ;  '{}{0}'.format(1)  ;  '{}{}'.format(1)  ;  '{a}'.format()  ;  '{'.format()
        '}'.format()  ;  '{{{}}}'.format(1)  ;  '{!x}'.format(1)
        """
    ),
    "markup": printed(
        """
        '<' + @  ;  @ + '<'  ;  @ + @  ;  '<' + (@ ~ '')  ;  @ + 1  ;  [@]  ;  '<' + @|string  ;  '<' + @|trim
        '<' + @|upper  ;  '<' + @|indent  ;  '<' + @|center(30)  ;  '<' + @[1:]  ;  '<' + @ * 2  ;  '<' + @|tojson
        '<' + @|replace('i', '>')  ;  @|truncate(5, true, '<', 0)  ;  @.split()  ;  @.partition(' ')  ;  @|e
        '<' + @.strip()  ;  @.replace('i', '<')  ;  @.join(['<', 1])  ;  @.startswith('it')
        ('%s %r'|safe) % (@, '<')  ;  ('{} {}'|safe).format(@, '<')  ;  '<' + '%s' % @  ;  '<%s'|safe|format('<')
        """,
        ["(quoted|safe)", "(quoted|e)"],
    ),
    "padding and words": printed(
        r"""
        word|center  ;  word|center(14)  ;  'ab'|center(5)  ;  three|center(width=4)  ;  word.center(14, '*')
        word.center(-1)  ;  word.center(14, 'ab')  ;  word.ljust(13, '.')  ;  word.rjust(13)  ;  word.ljust()
        '-7'.zfill(4)  ;  word.zfill(12)  ;  blank.zfill(2)  ;  padded.expandtabs()  ;  'a	bc	'.expandtabs(3)
        word|truncate  ;  word|truncate(8)  ;  word|truncate(10, leeway=0)  ;  word|truncate(10, true, '…', 0)
        word|truncate(5, leeway=0)  ;  missing|truncate  ;  three|truncate  ;  numbers|truncate
        """
    )
    + printed(
        """
        @|wordcount  ;  @.casefold()  ;  @.swapcase()  ;  @.istitle()  ;  @.isdecimal()  ;  @.isidentifier()
        @.isprintable()
        """,
        ["blank", "quoted", "unprintable", "'Aß ẞıİ ΟΔΟΣ'", "'A1 Bc ǅa'", "'1٢'", "'1²'", "'_é1'", "'नमस्ते'"],
    ),
    "filters on each kind": printed(
        """
        @|length  ;  @|trim  ;  @|list  ;  @|items|list  ;  @|join(',')  ;  @|first  ;  @|last  ;  @|tojson  ;  @|safe
        @|default('d')  ;  @|default('d', true)  ;  @|upper  ;  @|lower  ;  @|capitalize  ;  @|replace('l', 'L')
        @|int  ;  @|float  ;  @|dictsort  ;  @|map('upper')|list  ;  @|selectattr('a')|list  ;  @|reject('none')|list
        """,
        KINDS,
    ),
    "operators on each kind": printed(
        """
        'a' + @  ;  @ + 1  ;  @ + [1]  ;  'a' in @  ;  @ in ['a', 0]
        @ == 0  ;  @ == ''  ;  @ == none  ;  @.a  ;  @['a'] is defined  ;  @[0]  ;  @[-1]  ;  @.get('a')
        """,
        KINDS,
    ),
    "loops over each kind": [
        f"{{% for x in {kind} %}}{{{{ [x, loop.last, loop.length, loop.revindex] }}}}{{% else %}}none{{% endfor %}}"
        for kind in KINDS
    ],
    "text filters": printed(
        r"""
        padded|trim  ;  odd_spaces|trim  ;  csv|trim('ac')  ;  word|title  ;  "it's a-b_c"|title  ;  'aB ß'|capitalize
        'ß İ ǆ'|upper  ;  'ΑΣ İ'|lower  ;  csv|replace(',', '', 2)  ;  csv|replace('', '-')  ;  csv|replace(',', 1)
        'a\n\nb\n'|indent  ;  'a\nb'|indent(2)  ;  'a\nb'|indent(2, true)  ;  'a\nb'|indent(width=2, first=true)
        'a\n\nb'|indent(2, blank=true)  ;  'a\nb'|indent('> ')  ;  blank|indent(2, first=true)  ;  breaks|indent(1)
        word|reverse  ;  word|count
        quoted|e  ;  quoted|escape  ;  '%s=%03d %.2f'|format('a', three, half)  ;  '%(a)s'|format(a=1)
        quoted|safe ~ quoted  ;  [quoted|safe, quoted]|join  ;  quoted|safe|replace('b', '<')
        '<a>' ~ table|tojson|safe  ;  quoted|safe is string
        """
    ),
    "number filters": printed(
        """
        '12'|int  ;  ' 12 '|int  ;  '1.9'|int  ;  'x'|int(7)  ;  'x'|int(default=7)  ;  'ff'|int(base=16)  ;  -2.7|int
        '1.5'|float  ;  ' 1e3 '|float  ;  'x'|float(1.5)  ;  -3|abs  ;  half|round  ;  3.5|round  ;  three|round
        2.675|round(2)  ;  half|round(0, 'floor')  ;  half|round(method='ceil')
        """
    ),
    "list filters": printed(
        """
        words|sort  ;  words|sort(reverse=true)  ;  words|sort(case_sensitive=true)  ;  rows|sort(attribute='n')
        rows|sort(attribute='role,n')  ;  rows|sort(attribute='n', reverse=true)  ;  table|sort  ;  ['É', 'é', 'à']|sort
        table|items|sort(attribute='0')  ;  table|items|sort(attribute=0)  ;  words|reverse|list
        table|dictsort(true)  ;  table|dictsort(case_sensitive=true)  ;  table|dictsort(reverse=true)
        {'a': 2, 'b': 1}|dictsort(by='value')  ;  {'É': 1, 'à': 2}|dictsort
        words|unique|list  ;  words|unique(case_sensitive=true)|list  ;  rows|unique(attribute='role')|list
        numbers|min  ;  numbers|max  ;  words|max  ;  nothing|max  ;  rows|max(attribute='n')
        numbers|sum  ;  rows|sum(attribute='n')  ;  [[1], [2]]|sum(start=[])
        mixed|join('|')  ;  rows|join(',', attribute='role')  ;  numbers|join(d='-')
        rows|map(attribute='id')|list  ;  rows|map(attribute='id', default='-')|list  ;  mixed|map('string')|list
        [schema]|map(attribute='items.type')|list  ;  words|map('replace', 'a', 'x')|list  ;  rows|map('tojson')|join
        rows|selectattr('id')|list  ;  rows|selectattr('id', 'defined')|list  ;  rows|selectattr('id', 'none')|list
        rows|selectattr('role', 'equalto', 'user')|list  ;  rows|rejectattr('role', '==', 'user')|list
        rows|selectattr('role', 'in', ['tool'])|first  ;  rows|selectattr('id', 'undefined')|list
        mixed|select|list  ;  mixed|select('string')|list  ;  mixed|select('iterable')|list
        words|reject('equalto', 'a')|join  ;  table.keys()|reject('in', ['a'])|list
        numbers|batch(2)|list  ;  numbers|batch(2, 0)|list  ;  numbers|slice(2)|list
        rows|groupby('role')|map('first')|list  ;  rows|groupby('role')|map(attribute='list')|list
        missing|d('d')  ;  missing|default  ;  blank|default('d', boolean=true)  ;  missing|default(default_value=1)
        missing|default(none)  ;  table.z|default([])
        """
    ),
    "tojson": printed(
        """
        @|tojson  ;  @|tojson(indent=2)  ;  @|tojson(indent=0)  ;  @|tojson(indent=none)  ;  @|tojson(indent='\\t')
        @|tojson(ensure_ascii=true)  ;  @|tojson(ensure_ascii=false)  ;  @|tojson(true)  ;  @|tojson(2)
        @|tojson(false, 2)  ;  @|tojson(sort_keys=true, separators=(',', ':'))
        @|tojson(indent=1, separators=[';', '='])  ;  @|tojson(colour=true)
        """,
        ["[table, mixed, nothing, bare, unprintable, quoted, huge]"],
    )
    + printed(
        """
        {1: 2, none: 3, false: 4, 1.5: 5}|tojson  ;  (1, 2)|tojson  ;  [missing]|tojson  ;  {'a': table.z}|tojson
        table.items()|list|tojson  ;  numbers[1:]|tojson  ;  (numbers + [4])|tojson  ;  '<a>' + quoted|tojson
        """
    ),
    "string methods": printed(
        r"""
        padded.split()  ;  padded.split(none, 1)  ;  odd_spaces.split()  ;  blank.split()  ;  blank.split(',')
        csv.split(',')  ;  csv.split(',', 1)  ;  csv.split(',', 0)  ;  csv.split(',', -1)  ;  csv.split('')
        csv.split(',', maxsplit=1)  ;  csv.split(sep=',')  ;  csv.split(',')[-1]  ;  csv.split(',')[9]
        csv.split(',')|length  ;  csv.split(',')[1:]|join  ;  csv.split(',') is sequence
        csv.rsplit(',', 1)  ;  csv.rsplit(',')  ;  padded.rsplit(none, 1)  ;  csv.rsplit(',', maxsplit=1)
        csv.partition(',')  ;  csv.partition('x')  ;  csv.rpartition(',')  ;  csv.rpartition('x')
        breaks.splitlines()  ;  breaks.splitlines(true)  ;  'a\nb\n'.splitlines()
        padded.strip()  ;  padded.lstrip()  ;  padded.rstrip()  ;  padded.strip(none)  ;  padded.strip('')
        odd_spaces.strip()  ;  odd_spaces.lstrip()  ;  odd_spaces.rstrip()
        padded.strip('\n ')  ;  padded.lstrip('\n')  ;  padded.rstrip('\n')  ;  word.strip('héd')
        word.removeprefix('hé')  ;  word.removesuffix('ld')  ;  word.removeprefix('x')
        word.startswith('hé')  ;  word.startswith(('x', 'h'))  ;  word.startswith('')  ;  word.startswith('l', 2)
        word.endswith('ld')  ;  word.endswith(('x', 'y'))  ;  word.endswith('é', 0, 2)  ;  word.startswith(null)
        word.find('w')  ;  word.find('x')  ;  word.find('l', 4)  ;  word.find('l', -3, -1)  ;  word.rfind('l')
        word.index('w')  ;  word.index('x')  ;  word.rindex('l')  ;  word.count('l')  ;  word.count('')
        word.count('l', 3)  ;  word.replace('l', 'L')  ;  word.replace('l', 'L', 2)  ;  word.replace('l', 'L', 0)
        word.upper()  ;  word.lower()  ;  word.title()  ;  "it's a_b 1st".title()  ;  word.capitalize()
        '12'.isdigit()  ;  '½'.isdigit()  ;  blank.isdigit()
        word.isalpha()  ;  'é1'.isalnum()  ;  ' \n'.isspace()  ;  word.islower()  ;  word.isupper()  ;  word.isascii()
        ', '.join(words)  ;  ', '.join(table)  ;  ', '.join(numbers)  ;  null.strip()  ;  missing.strip()
        '{} {}'.format(1, 'a')  ;  '{1}{0}'.format(1, 2)  ;  '{a} {{}}'.format(a=1)  ;  '{:>5.2f}'.format(half)
        '{:03d} {:,}'.format(three, 1234)  ;  '{0[a]}'.format(table)  ;  word.nonsense()
        """
    ),
    "methods of lists and dicts": printed(
        """
        table.get('z')  ;  table.get('z', 1)  ;  table.get('C', 1)  ;  table.get('z', missing) is defined
        table.get('z', none) is none  ;  table.get(null)  ;  table.values()|list  ;  table.keys()|length
        'a' in table.keys()  ;  table.items()|first  ;  table.copy()  ;  numbers.copy()
        numbers.index(1)  ;  numbers.index(9)  ;  numbers.count(1)
        numbers.append(1)  ;  numbers.pop()  ;  table.update(a=1)  ;  table.pop('a')
        schema['items']  ;  schema.items()|list  ;  schema.get('items')  ;  schema.type
        dict(a=1)  ;  dict(table, a=2, z=3)  ;  dict([('a', 1)])  ;  dict(table|items)  ;  dict(**table)
        {'a': 1, 'b': 2, 'a': 3}  ;  dict.fromkeys(words)  ;  dict.fromkeys(csv, 0)  ;  dict.fromkeys(rows)
        """
    ),
    "indices and slices": printed(
        """
        @[1]  ;  @[-2]  ;  @[99]  ;  @[-99]  ;  @[:-1]  ;  @[-2:]  ;  @[::-1]  ;  @[::2]  ;  @[2:0:-1]  ;  @[5:1]
        @[-99:99]  ;  @[none:2]  ;  @[::0]  ;  @.0  ;  @[1:]|length  ;  @[1:][-1]  ;  @[::-1] is sequence
        """,
        ["word", "numbers"],
    )
    + printed("table.z.y  ;  table.C.y  ;  rows[9].role  ;  rows.0.role  ;  table[missing]  ;  numbers[1:] == [1, 2]"),
    "operators": printed(
        """
        three / 2  ;  4 / 2  ;  three // 2  ;  -three // 2  ;  three // -2  ;  half // 1  ;  -three % 2  ;  three % -2
        half % 1  ;  three ** 2  ;  2 ** -1  ;  three / zero  ;  three % zero  ;  0.1 + 0.2  ;  three * 1.0
        'ab' * three  ;  three * 'ab'  ;  'ab' * -1  ;  numbers * 2  ;  (1, 2) + (3,)  ;  1 + 2 ~ 3  ;  2 * 3 ~ 4
        1 < three < 5  ;  5 > three > 4  ;  three == 3.0  ;  yes == 1  ;  '3' == three  ;  'a' < 'B'  ;  [1] < [1, 0]
        (1, 2) == [1, 2]  ;  {'a': 1, 'b': 2} == {'b': 2, 'a': 1}  ;  missing == missing  ;  yes != (three > 1)
        'é' in word  ;  'z' not in table  ;  not 'z' in table  ;  'a' if no else 'b' if yes else 'c'
        ('a' if no) ~ 'b'  ;  ('a' if no) + 'b'  ;  'a' + three|string  ;  -three|abs  ;  no == no == no
        missing in table  ;  null in table  ;  three in table  ;  blank in word  ;  half > 0  ;  yes > 0
        """
    ),
    "literals": printed(
        r"""
        None  ;  True  ;  false  ;  1_000  ;  0x1f  ;  1e3  ;  'a' "b"  ;  [1, 2,]  ;  {'a': {'b': 1} }  ;  '}}'
        '\n\t\r\\\'\"'  ;  '\u00e9\x41\101'  ;  '\b\f'  ;  '{% generation %}'
        """
    ),
    "globals": printed(
        """
        range(3)|list  ;  range(1, 3)|list  ;  range(three, -1, -1)|list  ;  range(3, 1)|list  ;  range(-1)|list
        range(5)[-1]  ;  range(5)|length  ;  range(0, 3, 0)|list  ;  range(100001)|length
        raise_exception('no')  ;  raise_exception(three)  ;  nonsense()  ;  three|nonsense  ;  three is nonsense
        strftime_now('%d %b %Y')  ;  strftime_now('%A, %B %-d, %Y %H:%M:%S')  ;  strftime_now('%y %j %I %p %e %%')
        strftime_now('%c|%x|%X')  ;  strftime_now('%z%Z')  ;  strftime_now('%f')  ;  strftime_now('%Y年%m月')
        bos_token ~ eos_token  ;  pad_token is defined  ;  add_generation_prompt  ;  messages
        """
    ),
    "statements": lines(
        """
        {% for x in words %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.length] }}{% endfor %}
        {% for x in words %}{{ [loop.first, loop.last, loop.depth, loop.cycle(1, 2)] }}{% endfor %}
        {% for x in words %}{{ loop.previtem }}-{{ loop.nextitem }}{{ loop.nextitem is defined }},{% endfor %}
        {% for x in rows %}{{ loop.previtem.role }}{% endfor %}
        {% for x in rows %}{{ loop.changed(x.n) }}{% endfor %}
        {% for x in numbers if x > 1 %}{{ x }}{{ loop.last }}{{ loop.length }}{% endfor %}
        {% for x in numbers|select('odd') %}{{ x }}{{ loop.last }}{{ loop.length }}{% endfor %}
        {% for x in csv.split(',') %}{{ x }}{{ loop.last }}{{ loop.revindex }}{% endfor %}
        {% for x in table.items() %}{{ x }}{{ loop.last }}{% endfor %}
        {% for k, v in table|items %}{{ k }}={{ v }}{{ loop.last }}{% endfor %}
        {% for k, v in table %}{{ k }}{% endfor %}
        {% for a, (b, c) in [(1, (2, 3))] %}{{ a }}{{ b }}{{ c }}{% endfor %}
        {% for x in numbers %}{% if x == 1 %}{% break %}{% endif %}{{ x }}{% endfor %}
        {% for x in numbers %}{% if x == 1 %}{% continue %}{% endif %}{{ x }}{% endfor %}
        {% for x in [[1, [2]]] recursive %}{{ loop(x) if x is iterable else x ~ loop.depth }}{% endfor %}
        {% for x in numbers %}{% set outer = loop %}{% for y in 'ab' %}{{ outer.index }}{% endfor %}{% endfor %}
        {% set a = 0 %}{% for x in numbers %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}
        {% for x in numbers %}{% if loop.first %}{% set a = x %}{% endif %}{{ a }},{% endfor %}{{ x }}
        {% for x in numbers %}{% set x = x + 1 %}{{ x }}{% endfor %}
        {% if yes %}{% set a = 1 %}{% endif %}{{ a }}
        {% set messages = messages[1:] %}{{ messages|length }}
        {% set a, b = csv.split(',', 1) %}{{ b }}{{ a }}
        {% set a, b = numbers %}{{ a }}
        {% set a = 1, 2 %}{{ a }}
        {% set a %} x{{ three }} {% endset %}{{ a }}{{ '<' + a }}{{ a is string }}
        {% set a | trim %} x {% endset %}{{ a }}
        {% set table.a = 1 %}{{ table }}
        {% set n = namespace(a=0) %}{% for x in numbers %}{% set n.a = n.a + x %}{% endfor %}{{ n.a }}{{ n.b }}
        {% set n = namespace(table, z=1) %}{{ n.a }}{{ n['z'] }}
        {% set n = namespace() %}{% set n.a %}x{% endset %}{{ n.a }}
        {% set n = namespace(a=[]) %}{% for x in 'ab' %}{% set n.a = n.a + [x] %}{% endfor %}{{ n.a }}{{ n.a[-1] }}
        {% set n = namespace(a=[]) %}{% for x in range(999) %}{% set n.a = n.a + [x] %}{% endfor %}{{ n.a|sum }}
        {% set n = namespace(a=1) %}{% macro f() %}{% set n.a = n.a + 1 %}{% endmacro %}{{ f() }}{{ n.a }}
        {% with a = 1 %}{{ a }}{% endwith %}{{ a }}
        {% filter upper|trim %} {{ word }} {% endfilter %}
        {% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ f(1) }}{{ f(b=3, a=4) }}{{ f() }}{{ f(1, none) }}
        {% macro f(a) %}{{ a }}{% endmacro %}{{ f(1, 2) }}
        {% macro f(a) %}{{ a }}{% endmacro %}{{ f(b=2) }}
        {% macro f(a, b) %}{{ a }}{{ b }}{% endmacro %}{{ f(*[1, 2]) }}{{ f(**{'a': 3, 'b': 4}) }}
        {% macro f() %} <a> {% endmacro %}{{ '<' + f()|trim }}{{ f() + '<' }}{{ f()|length }}{{ f() is string }}
        {% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(40) }}
        {% macro f() %}{{ g() }}{% endmacro %}{% macro g() %}{{ word }}{% endmacro %}{{ f() }}
        {% macro f() %}{{ a }}{% endmacro %}{% set a = 1 %}{{ f() }}{% set a = 2 %}{{ f() }}
        {% macro f() %}{{ x }}{% endmacro %}{% for x in numbers %}{{ f() }}{% endfor %}
        {% macro f() %}({{ caller(1) }}){% endmacro %}{% call(a) f() %}{{ a }}{% endcall %}
        {% macro f(a, b=2) %}{{ [a, b, varargs] }}{% endmacro %}{{ f(1) }}{{ f(1, 3, 4, 5) }}{{ f(b=1) }}
        {% macro f(a) %}{{ [a, kwargs] }}{% endmacro %}{{ f(1) }}{{ f(z=1, a=2, b=3) }}{{ f(1, a=2) }}
        {% macro f() %}{{ varargs }}{% endmacro %}{{ f(a=1) }}
        {% macro f() %}{{ kwargs }}{% endmacro %}{{ f(1) }}
        {% macro f(kwargs) %}{{ kwargs }}{% endmacro %}{{ f(1) }}
        {% macro f(a) %}{{ a }}{{ kwargs }}{{ f(*varargs) if varargs }}{% endmacro %}{{ f(1, 2, 3, k=4) }}
        {% macro f() %}{{ caller() }}{{ kwargs }}{% endmacro %}{% call f(a=1) %}b{% endcall %}
        {% set a = [1, 2] %}{% macro f() %}{{ a[1:] }}{% endmacro %}{{ f() }}
        {% set c = cycler(1, 2) %}{{ [c.next(), c.current, c.next(), c.next(), c.reset(), c.next()] }}
        {% set c = cycler(1, 9) %}{{ 0 < c.next() < 2 }}{{ c.current }}
        {% set j = joiner() %}{% set k = joiner('|') %}{% for x in words %}{{ j() }}{{ k() }}{{ x }}{% endfor %}
        {% if no %}a{% elif zero %}b{% else %}{% if yes %}c{% endif %}{% endif %}
        {% with a = 1, b = 2 %}{{ a + b }}{% endwith %}
        {% autoescape false %}{{ quoted }}{% endautoescape %}"\\n'
        {% raw %}{{ a }}{% generation %}{% endraw %}
        {% generation %}{{ word }}{% endgeneration %}
        {% generation %}{% set a = 1 %}{% endgeneration %}{{ a }}
        {% for x in numbers %}{% generation %}{{ x }}{{ loop.last }}{% endgeneration %}{% endfor %}
        """
    ),
    "white space": [
        "a\n  {% if yes %}\n  b\n  {% endif %}\nc",
        "a \n {%- if yes -%} \n b \n {%- endif -%} \n c",
        "a\n  {%+ if yes +%}\nb{% endif %}",
        "a  {% if yes %} \nb{% endif %}\n\nc",
        "a\n\t{{ three }}\n {{- three -}} \nb",
        "a\n  {# note #}\nb {#- note -#} c",
        "a\r\n  {% if yes %}\r\nb\rc{% endif %}\r\n",
        "{{ 'a\r\nb\nc' }}",
        "a\u00a0\u3000{{- three -}}\u00a0\u3000b",
        "a\n\u00a0{% if yes %}b{% endif %}",
        "a\n  {% generation %}\n b\n  {%- endgeneration -%} \nc",
    ],
}
# No published template that we know of needs these. They must be refused, and never give another prompt.
LACKING = [
    *printed(
        """
        numbers|select  ;  word|wordwrap(5)  ;  word|striptags  ;  word.encode()  ;  '{:n}'.format(three)
        ('%1000001s' % word)|length  ;  word.center(1000001)|length  ;  '%.2000f' % half
        """
    ),
    "{% autoescape true %}{{ quoted }}{% endautoescape %}",
    "{% macro f() %}{{ caller() }}{% endmacro %}{% call f() %}{{ varargs }}{% endcall %}",
]
# These are about how a template begins and ends, and about its line ends.
WHOLE_TEMPLATES = ["a\n", "a\n\n", "a\r\n", "  {% if yes %}\na{% endif %}\n", "a\r\nb\rc{{ 'd\r\ne' }}"]
FAILS = "<an error>"


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def ours(url: str, **variables: Any) -> str:
    try:
        tokens = post(f"{url}/tokenize", {"messages": MESSAGES, "chat_template_kwargs": {**VARIABLES, **variables}})
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 400
        return FAILS
    return post(f"{url}/detokenize", {"tokens": tokens["tokens"]})["prompt"]


def theirs(tokenizer: Any, template: str) -> str:
    try:
        return tokenizer.apply_chat_template(
            MESSAGES, chat_template=template, tokenize=False, add_generation_prompt=True, **VARIABLES
        )
    except (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        # A template's fault comes out as whatever Python raised.
        return FAILS


def model_with(template: str, parent: Path) -> str:
    folder = shutil.copytree(MODEL, parent / "model")
    (folder / "chat_template.jinja").write_bytes(template.encode())
    return str(folder)


@pytest.fixture
def tokenizer(monkeypatch: pytest.MonkeyPatch) -> Any:
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY))
    file = str(MODEL / "tokenizer.json")
    return transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token="<s>", eos_token="</s>")


def serving_branches(cases: list[str], parent: Path) -> AbstractContextManager[str]:
    """Serves cases as the branches of one template, which the variable `case` chooses among."""
    template = "".join(f"{{% if case == {number} %}}{case}{{% endif %}}" for number, case in enumerate(cases))
    return serving(model_with(template, parent), "--template-date", TODAY.date().isoformat())


@pytest.fixture(params=CASES)
def group(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[tuple[list[str], str]]:
    # Brackets shield a case's white space.
    cases = [f"[{case}]" for case in CASES[request.param]]
    with serving_branches(cases, tmp_path) as url:
        yield cases, url


def test_what_is_lacking_is_refused(tokenizer: Any, tmp_path: Path) -> None:
    with serving_branches(LACKING, tmp_path) as url:
        for number, case in enumerate(LACKING):
            assert ours(url, case=number) == FAILS != theirs(tokenizer, case), case


def test_a_snippet_gives_what_it_gives_in_transformers(group: tuple[list[str], str], tokenizer: Any) -> None:
    cases, url = group
    results = [(case, theirs(tokenizer, case), ours(url, case=number)) for number, case in enumerate(cases)]
    differences = [f"{case!r}: wanted {wanted!r}, got {got!r}" for case, wanted, got in results if got != wanted]
    assert not differences, "\n".join(differences)
    assert any(wanted != FAILS for _, wanted, _ in results)


@pytest.mark.parametrize("in_settings", [False, True])
@pytest.mark.parametrize("template", WHOLE_TEMPLATES)
def test_a_whole_template_gives_what_it_gives_in_transformers(
    template: str, in_settings: bool, tokenizer: Any, tmp_path: Path
) -> None:
    folder = Path(model_with(template, tmp_path))
    if in_settings:
        (folder / "chat_template.jinja").unlink()
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}), "utf-8")
    with serving(str(folder)) as url:
        assert ours(url) == theirs(tokenizer, template) != FAILS
