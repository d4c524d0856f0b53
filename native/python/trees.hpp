// A tree is a message of dicts, lists and tuples, whose leaves are scalars, strings and small dense
// arrays. Its encoding holds the arrays' elements too, so it needs neither pickle nor a block each.
#pragma once

#include <string>
#include <string_view>

#include "bindings.hpp"

namespace peerlane {

// False if the message is no such tree, or is too large to gain from it.
bool encode_tree(nb::handle message, std::string& bytes);

// The bytes may be from another host. Raises `TransferError` if they are no tree.
nb::object decode_tree(std::string_view bytes);

}  // namespace peerlane
