// A plugin built for another TensorFlow: it needs a symbol that this one lacks.
namespace tensorflow {
extern int symbol_of_another_release;
}

extern "C" int SE_InitPlugin() { return tensorflow::symbol_of_another_release; }
