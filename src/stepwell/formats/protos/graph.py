"""Graphs, and what a `.meta` file or a SavedModel keeps round them.

Members that are left out here survive in a parsed message as unknown fields.
"""

from stepwell.formats.protos import saved_objects, saver, tensor
from stepwell.formats.protos._schema import declare

_types = declare(
    __name__,
    """
    message AttrValue {
      message ListValue {
        repeated bytes s = 2;
        repeated int64 i = 3;
        repeated float f = 4;
        repeated bool b = 5;
        repeated DataType type = 6;
        repeated TensorShapeProto shape = 7;
        repeated TensorProto tensor = 8;
        repeated NameAttrList func = 9;
      }
      oneof value {
        ListValue list = 1;
        bytes s = 2;
        int64 i = 3;
        float f = 4;
        bool b = 5;
        DataType type = 6;
        TensorShapeProto shape = 7;
        TensorProto tensor = 8;
        string placeholder = 9;
        NameAttrList func = 10;
      }
    }
    message NameAttrList { string name = 1; map<string, AttrValue> attr = 2; }
    message NodeDef {
      string name = 1;
      string op = 2;
      repeated string input = 3;
      string device = 4;
      map<string, AttrValue> attr = 5;
    }
    message GraphDef {
      repeated NodeDef node = 1;
      FunctionDefLibrary library = 2;
      int32 version = 3;
      VersionDef versions = 4;
    }

    message OpDef {
      message ArgDef {
        string name = 1;
        string description = 2;
        DataType type = 3;
        string type_attr = 4;
        string number_attr = 5;
        string type_list_attr = 6;
        bool is_ref = 16;
      }
      message AttrDef {
        string name = 1;
        string type = 2;
        AttrValue default_value = 3;
        string description = 4;
        bool has_minimum = 5;
        int64 minimum = 6;
        AttrValue allowed_values = 7;
      }
      string name = 1;
      repeated ArgDef input_arg = 2;
      repeated ArgDef output_arg = 3;
      repeated AttrDef attr = 4;
      string summary = 5;
      string description = 6;
      OpDeprecation deprecation = 8;
      bool is_aggregate = 16;
      bool is_stateful = 17;
      bool is_commutative = 18;
      bool allows_uninitialized_input = 19;
      repeated string control_output = 20;
    }
    message OpDeprecation { int32 version = 1; string explanation = 2; }
    message OpList { repeated OpDef op = 1; }
    message FunctionDefLibrary {
      repeated FunctionDef function = 1;
      repeated GradientDef gradient = 2;
      repeated RegisteredGradient registered_gradients = 3;
    }
    message FunctionDef {
      OpDef signature = 1;
      repeated NodeDef node_def = 3;
      map<string, string> ret = 4;
      map<string, AttrValue> attr = 5;
      map<string, string> control_ret = 6;
    }
    message GradientDef { string function_name = 1; string gradient_func = 2; }
    message RegisteredGradient { string gradient_func = 1; string registered_op_type = 2; }

    message VariableDef {
      string variable_name = 1;
      string initializer_name = 2;
      string snapshot_name = 3;
      SaveSliceInfoDef save_slice_info_def = 4;
      bool is_resource = 5;
      string initial_value_name = 6;
      bool trainable = 7;
    }
    message SaveSliceInfoDef {
      string full_name = 1;
      repeated int64 full_shape = 2;
      repeated int64 var_offset = 3;
      repeated int64 var_shape = 4;
    }

    message CollectionDef {
      message NodeList { repeated string value = 1; }
      message BytesList { repeated bytes value = 1; }
      message Int64List { repeated int64 value = 1; }
      message FloatList { repeated float value = 1; }
      oneof kind {
        NodeList node_list = 1;
        BytesList bytes_list = 2;
        Int64List int64_list = 3;
        FloatList float_list = 4;
      }
    }
    message TensorInfo {
      message CooSparse {
        string values_tensor_name = 1;
        string indices_tensor_name = 2;
        string dense_shape_tensor_name = 3;
      }
      oneof encoding { string name = 1; CooSparse coo_sparse = 4; }
      DataType dtype = 2;
      TensorShapeProto tensor_shape = 3;
    }
    message SignatureDef {
      map<string, TensorInfo> inputs = 1;
      map<string, TensorInfo> outputs = 2;
      string method_name = 3;
    }
    message MetaGraphDef {
      message MetaInfoDef {
        string meta_graph_version = 1;
        OpList stripped_op_list = 2;
        repeated string tags = 4;
        string tensorflow_version = 5;
        string tensorflow_git_version = 6;
        bool stripped_default_attrs = 7;
      }
      MetaInfoDef meta_info_def = 1;
      GraphDef graph_def = 2;
      SaverDef saver_def = 3;
      map<string, CollectionDef> collection_def = 4;
      map<string, SignatureDef> signature_def = 5;
      repeated AssetFileDef asset_file_def = 6;
      SavedObjectGraph object_graph_def = 7;
    }
    message AssetFileDef { TensorInfo tensor_info = 1; string filename = 2; }
    message SavedModel {
      int64 saved_model_schema_version = 1;
      repeated MetaGraphDef meta_graphs = 2;
    }
    """,
    imports=[saved_objects, saver, tensor],
)

AssetFileDef = _types["AssetFileDef"]
AttrValue = _types["AttrValue"]
GraphDef = _types["GraphDef"]
MetaGraphDef = _types["MetaGraphDef"]
NodeDef = _types["NodeDef"]
SavedModel = _types["SavedModel"]
VariableDef = _types["VariableDef"]
