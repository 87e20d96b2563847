"""Changes to a file that keep its outer layers in order, checksums included, so that they reach the code within."""

import base64
import copy
import functools
import io
import json
import pickle
import pickletools
import struct
import zipfile

SIZES = [10**6, 2 * 10**7, 10**8, 2**31, 10**10, 2**63, 10**30]
NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65_536, -(10**8), *SIZES]
ODD = [None, True, False, "", "a", "9" * 9, "cuda", "|O", "<U999999", 0.5, -1e300, 1e9, [], {}, [[]], [0], [1] * 50_000]
ODD += [[10**5, 10**5], [10**9, 0], {"$": "float", "text": "nan"}, {"$": "int", "hex": "f" * 8000}]
ODD += [{"$": "range", "items": [0, 65_536, 1]}, {"$": "tuple", "items": []}, {"$": "space.multi_binary", "n": 10**9}]
ODD += [{"$": "space.discrete", "n": 10**9, "start": 0, "dtype": "int64"}, {"$": "space.tuple", "items": []}]
ODD += [{"$": "numpy.objects", "shape": [size, 0], "items": []} for size in (3, 10**8)]
CLASSES = ["torch.nn:Transformer", "torch.nn:Linear", "torch.nn:Module", "torch.optim:LBFGS", "canter.nets:NatureCNN"]
CLASSES += [f"canter.data:{kind}Buffer" for kind in ("Base", "HerReplay", "PrioritizedReplay", "MaskableRollout")]
ODD += [{"$": "class", "name": name} for name in CLASSES]
PICKLED = ":serialized:"


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file.getvalue()


def split_tensors(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join_tensors(header, payload):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + payload


def edited(data, edit):
    """`edit` changes the values, or the attributes in a zip of Stable-Baselines3's, and the tensors' header."""
    members = members_of(data)
    if "data" in members:
        edit(values := json.loads(members["data"]), {})
        return zipped(members | {"data": json.dumps(values)})
    manifest, (header, payload) = json.loads(members["canter.json"]), split_tensors(members["tensors.safetensors"])
    edit(manifest["values"], header)
    return zipped({"canter.json": json.dumps(manifest), "tensors.safetensors": join_tensors(header, payload)})


def setting(changes):
    """An edit that sets values by their dotted places."""

    def edit(values, _):
        for place, value in changes.items():
            *parents, key = place.split(".")
            functools.reduce(dict.get, parents, values)[key] = value

    return edit


def mutate(data, rng, name=""):
    """`data` with a change to one of its layers. `name` is the member's, if it is one."""
    if rng.random() < 0.04:
        return _in_bytes(data, rng)
    if data.startswith(b"PK"):
        return _in_zip(data, rng)
    if name == "tensors.safetensors":
        header, payload = split_tensors(data)
        if rng.random() < 0.5:
            return join_tensors(_in_tree(header, rng), payload)
        return join_tensors(header, _in_values(header, payload, rng))
    if name in ("canter.json", "data"):
        tree = json.loads(data)
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            if isinstance(tree.get("values"), dict) and rng.random() < 0.97:
                values = tree["values"]  # of a checkpoint, only these two are read to go on with a run
                _in_tree(values.get(rng.choice([":running state", ":checkpoint"]), values), rng)
            else:
                _in_tree(tree, rng)
        return json.dumps(tree).encode()
    return _in_pickle(data, rng) if data.startswith(b"\x80") else _in_bytes(data, rng)


def _in_bytes(data, rng):
    start = rng.randrange(len(data) + 1) if rng.random() < 0.6 else max(len(data) - rng.randrange(300), 0)
    filler = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4)])
    overwritten = data[:start] + filler + data[start + len(filler) :]
    return rng.choice([data[:start], overwritten, overwritten, data[:start] + filler + data[start:]])


def _in_zip(data, rng):
    members = members_of(data)
    weights = [20 if name.endswith((".json", "data", "data.pkl")) else 4 if "." in name else 0.5 for name in members]
    (name,), chance = rng.choices(list(members), weights), rng.random()
    if chance < 0.02:
        del members[name]
    elif chance < 0.04:
        members[name] = rng.choice(list(members.values()))
    else:
        members[name] = mutate(members[name], rng, name)
    return zipped(members, zipfile.ZIP_DEFLATED if rng.random() < 0.05 else zipfile.ZIP_STORED)


def _in_values(header, payload, rng):
    """One number of one array, which may be an index or a count."""
    spans = [entry["data_offsets"] for entry in header.values() if "data_offsets" in entry]
    begin, end = rng.choice(spans or [(0, 0)])
    layout, value = rng.choice([("<i", -1), ("<i", 2**31 - 1), ("<q", 10**9), ("<q", -(10**9)), ("<d", float("nan"))])
    number = struct.pack(layout, value)
    start = begin + len(number) * rng.randrange(max((end - begin) // len(number), 1))
    return (payload[:start] + number + payload[start + len(number) :])[: len(payload)]


def _somewhere(tree, rng):
    """A container and one of its keys, by a walk from the top, so that an option is as likely as a whole network."""
    while True:
        key = rng.choice(list(tree)) if isinstance(tree, dict) else rng.randrange(len(tree))
        if not (isinstance(child := tree[key], dict | list) and child) or rng.random() < 0.15:
            return tree, key
        tree = child


def _in_tree(tree, rng):
    if not tree:
        return tree
    (holder, key), (other, other_key) = _somewhere(tree, rng), _somewhere(tree, rng)
    value, chance = holder[key], rng.random()
    if isinstance(value, dict) and isinstance(value.get(PICKLED), str) and chance < 0.7:
        holder, key, value = value, PICKLED, value[PICKLED]
    if isinstance(holder, dict) and PICKLED in holder and isinstance(text := holder[PICKLED], str) and len(text) > 20:
        holder[PICKLED] = base64.b64encode(_in_pickle(base64.b64decode(text), rng)).decode()
    elif type(value) in (int, float) and chance < 0.6:
        holder[key] = rng.choice(NUMBERS)
    elif type(value) is bool and chance < 0.6:
        holder[key] = not value
    elif isinstance(value, list) and len(json.dumps(value)) < 500 and chance < 0.3:
        holder[key] = value * rng.choice([2, 1000])
    elif (chance := rng.random()) < 0.15:
        del holder[key]
    elif chance < 0.3:
        holder[key] = copy.deepcopy(other[other_key])
    elif chance < 0.4 and other is holder:
        holder[key], other[other_key] = other[other_key], value
    else:
        holder[key] = copy.deepcopy(rng.choice(rng.choice([NUMBERS, ODD, ODD])))
    return tree


def _pushing(value):
    """The instructions that put a value on the stack, and remember nothing."""
    pickler = pickle.Pickler(file := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def _in_pickle(data, rng):
    """The reader goes by no frame's length, so those need no repair."""
    try:
        found = [(code.name, position) for code, _, position in pickletools.genops(data)]
    except ValueError:  # it has been changed already
        return _in_bytes(data, rng)
    ends = [position for _, position in found[1:]] + [len(data)]
    names, parts = [name for name, _ in found], [data[start:end] for (_, start), end in zip(found, ends)]
    family = rng.choice(["INT", "INT", "UNICODE", "GET", "NONE", "NEWTRUE", "NEWFALSE", "FLOAT", "BYTE", "TUPLE", ""])
    alike = [place for place, name in enumerate(names) if family in name] or range(len(parts))
    place, chance = rng.choice(alike), rng.random()
    if family == "INT" and chance < 0.7:
        parts[place] = _pushing(rng.choice(NUMBERS))
    elif chance < 0.4:
        parts[place] = parts[rng.choice(alike)]
    elif chance < 0.85:  # whatever it made is put aside for something else, and the stack keeps its order
        parts[place] += pickle.POP + _pushing(rng.choice(rng.choice([NUMBERS, ODD[:19]])))
    else:
        parts[place] = rng.choice([b"", parts[place] * 2, rng.choice(parts)])
    return b"".join(parts)
