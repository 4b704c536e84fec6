// Failures are exceptions inside the library, and become messages at its C boundary.
#pragma once

#include <exception>
#include <string>

namespace ortkv {

template <class Action>
const char* message_if_fails(Action&& action) noexcept {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace ortkv
