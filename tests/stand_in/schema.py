"""Unity's messages, as classes that the `protobuf` package makes from a table."""

from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_TABLE = {
    "Header": "1 status int32, 2 message string",
    "Message": "1 header Header, 2 output Output, 3 input Input",
    "Output": "1 step StepOutput, 2 start StartOutput",
    "Input": "1 step StepInput, 2 start StartInput",
    "StartOutput": "1 name string, 2 communication_version string, 5 behaviors Behavior*, 7 package_version string, "
    "8 capabilities Capabilities",
    "StartInput": "1 seed int32, 2 communication_version string, 3 package_version string, "
    "4 capabilities Capabilities, 5 num_areas int32",
    "Capabilities": "1 base bool, 2 many_pngs bool, 3 mapping bool, 4 hybrid bool, 5 analytics bool, "
    "6 entity_lists bool, 7 groups bool",
    "Behavior": "3 old_sizes int32*, 6 old_is_continuous int32, 7 name string, 8 is_training bool, 9 spec ActionSpec",
    "ActionSpec": "1 continuous int32, 2 discrete int32, 3 branches int32*",
    "StepOutput": "2 entries AgentsEntry*, 3 side_channel bytes",
    "AgentsEntry": "1 key string, 2 value Agents",
    "Agents": "1 agents Agent*",
    "Agent": "7 reward float, 8 done bool, 9 max_step bool, 10 id int32, 11 mask bool*, 13 observations Observation*, "
    "14 group int32, 15 group_reward float",
    "Observation": "1 shape int32*, 2 compression int32, 3 files bytes, 4 floats Floats, 5 mapping int32*, "
    "6 properties int32*, 7 type int32, 8 name string",
    "Floats": "1 values float*",
    "StepInput": "1 entries ActionsEntry*, 4 command int32, 5 side_channel bytes",
    "ActionsEntry": "1 key string, 2 value Actions",
    "Actions": "1 actions Action*",
    "Action": "1 old float*, 4 value float, 6 continuous float*, 7 discrete int32*",
}


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="stand_in.proto", syntax="proto3")
    for name, fields in _TABLE.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in _TABLE:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _TABLE}


proto = SimpleNamespace(**_classes())
