"""The objects and functions that a TensorFlow 2 SavedModel lists beside its graph."""

from stepwell.formats.protos import tensor, trackable
from stepwell.formats.protos._schema import declare

_types = declare(
    __name__,
    """
    message StructuredValue {
      oneof kind {
        NoneValue none_value = 1;
        double float64_value = 11;
        sint64 int64_value = 12;
        string string_value = 13;
        bool bool_value = 14;
        TensorSpecProto tensor_spec_value = 33;
        ListValue list_value = 51;
        TupleValue tuple_value = 52;
        DictValue dict_value = 53;
        NamedTupleValue named_tuple_value = 54;
      }
    }
    message NoneValue {}
    message ListValue { repeated StructuredValue values = 1; }
    message TupleValue { repeated StructuredValue values = 1; }
    message DictValue { map<string, StructuredValue> fields = 1; }
    message PairValue { string key = 1; StructuredValue value = 2; }
    message NamedTupleValue { string name = 1; repeated PairValue values = 2; }
    message TensorSpecProto { string name = 1; TensorShapeProto shape = 2; DataType dtype = 3; }

    message SavedObjectGraph {
      repeated SavedObject nodes = 1;  // numbered as in the checkpoint's graph of objects
      map<string, SavedConcreteFunction> concrete_functions = 2;
    }
    message SavedObject {
      repeated TrackableObjectGraph.TrackableObject.ObjectReference children = 1;
      repeated TrackableObjectGraph.TrackableObject.SlotVariableReference slot_variables = 3;
      oneof kind {
        SavedFunction function = 6;
        SavedVariable variable = 7;
        SavedBareConcreteFunction bare_concrete_function = 8;
        SavedConstant constant = 9;
        CapturedTensor captured_tensor = 12;
      }
    }
    message SavedFunction {
      repeated string concrete_functions = 1;
      FunctionSpec function_spec = 2;
    }
    message SavedBareConcreteFunction { string concrete_function_name = 1; }
    message FunctionSpec { StructuredValue fullargspec = 1; bool is_method = 2; }
    message SavedConcreteFunction {
      repeated int32 bound_inputs = 2;  // the objects that follow the arguments
      StructuredValue canonicalized_input_signature = 3;
      StructuredValue output_signature = 4;
    }
    message SavedVariable { bool trainable = 3; string name = 6; }
    message SavedConstant { string operation = 1; }
    message CapturedTensor { string name = 1; string concrete_function = 2; }
    """,
    imports=[tensor, trackable],
)

SavedObjectGraph = _types["SavedObjectGraph"]
