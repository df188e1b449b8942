// Includes shardfit's whole public API.
#pragma once

#include "shardfit/doctor.h"
#include "shardfit/error.h"
#include "shardfit/job.h"
#include "shardfit/model.h"
#include "shardfit/size.h"
