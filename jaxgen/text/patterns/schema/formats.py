"""The values of `format`. Each pattern matches the common part of its format, and nothing else."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = "T(nH(nM(nS)?)?|nM(nS)?|nS)"
_DURATION = f"P((nY(nM(nD)?)?|nM(nD)?|nD)({_DURATION_TIME})?|{_DURATION_TIME}|nW)".replace("n", r"\d{1,6}")

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEXTET = "[0-9a-fA-F]{1,4}"
_IPV6 = "|".join(
    [f"{_HEXTET}(:{_HEXTET}){{7}}"]
    + [
        ":".join([_HEXTET] * count)
        + "::"
        + (f"({_HEXTET}(:{_HEXTET}){{0,{6 - count}}})?" if count < 7 else "")
        for count in range(8)
    ]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"

_NAME_CHARACTER = "([a-zA-Z0-9._~!$&'()*+,;=-]|%[0-9a-fA-F]{2})"
_PATH_CHARACTER = f"({_NAME_CHARACTER}|[:@])"
_PATH = f"(/{_PATH_CHARACTER}*)*"
_AUTHORITY = rf"//(({_NAME_CHARACTER}|:)*@)?{_NAME_CHARACTER}*(:\d{{1,5}})?"
_QUERY_AND_FRAGMENT = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}{_PATH}|/?{_PATH_CHARACTER}+{_PATH}){_QUERY_AND_FRAGMENT}"
_RELATIVE_PATH = f"({_AUTHORITY}{_PATH}|/({_PATH_CHARACTER}+{_PATH})?|({_NAME_CHARACTER}|@)+{_PATH})?"
_URI_REFERENCE = f"{_URI}|{_RELATIVE_PATH}{_QUERY_AND_FRAGMENT}"
_JSON_POINTER = "(/([^~/]|~[01])*)*"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": _IPV4,
    "ip-address": _IPV4,
    "ipv6": _IPV6,
    "hostname": _HOSTNAME,
    "host-name": _HOSTNAME,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": r"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|%[0-9a-fA-F]{2}|\{[+#./;?&]?\w+(,\w+)*\})*",
    "json-pointer": _JSON_POINTER,
    "relative-json-pointer": f"(0|[1-9]{{1,3}})(#|{_JSON_POINTER})",
}
FORMAT_MAX_LENGTHS = {"hostname": 253, "host-name": 253}
UNENFORCEABLE_FORMATS = ("regex", "idn-hostname")  # Any other name is an annotation.
